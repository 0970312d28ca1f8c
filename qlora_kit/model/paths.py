"""Three ways from a Pack to the states of its scored rows, from the most general to the fastest.

Between calls the model is always the plain PEFT model, ready to generate or be saved. A path that needs other modules
puts them in for the length of one forward and backward pass.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface

from qlora_kit.model.attention import Attention, TiledAttention
from qlora_kit.model.base import decoder_layers
from qlora_kit.model.block import Block, Pass, rms_norm
from qlora_kit.model.flex import FlexForest, forest_arrays, padded_rows
from qlora_kit.model.head import Head
from qlora_kit.model.kernels import Kernels
from qlora_kit.model.linear import Projection, project
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Pack, padded

ALIGN = 16  # rows of a pack. A CPU's bfloat16 products lose a tenth of their speed on other counts.


class StandIn(nn.Module):
    """Calls a function in place of a module, and looks like that module otherwise."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]):
        super().__init__()
        self.module, self.forward = module, function

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


class StockPath:
    """The model's own forward pass, one example at a time. It is right for any architecture."""

    name, compiled = "stock", False
    longest: float = 0  # of the examples that may share a pack

    def __init__(self, model: nn.Module):
        self.model = model
        self.device = model.get_input_embeddings().weight.device
        self.layers = decoder_layers(model)[1]
        self.head = Head(nn.Identity(), model.config.get_text_config().vocab_size, Kernels())
        self.dropouts = [m.lora_dropout for m in model.modules() if isinstance(m, LoraLayer)]

    def sized(self, pack: Pack) -> Pack:
        """The pack, padded to a size that suits this path's kernels."""
        return pack

    def arrays(self, pack: Pack, dropout: bool) -> dict[str, np.ndarray]:
        """All that a pass reads on the device. `states` gets them as its `inputs`."""
        # The whole example, since some models' RoPE depends on its length.
        return {"tokens": pack.examples[0].ids.astype(np.int64), "rows": pack.rows, "wanted": pack.wanted}

    def states(self, pack: Pack, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        tokens, rows = inputs["tokens"][None], inputs["rows"]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            return self.model(tokens, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(tokens, use_cache=False).logits[0, rows]

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            self._recompute_layers(stack, thrift)
            if dropout:
                stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
                torch.manual_seed(pack.examples[0].seed)
                for module in self.dropouts:
                    stack.callback(module.train().eval)
            yield

    def _recompute_layers(self, stack: ExitStack, thrift: Thrift) -> None:
        for index, layer in enumerate(list(self.layers)[: thrift.layers]):
            replace_module(stack, self.layers, str(index), StandIn(layer, partial(thrift.run, index, layer)))


class PackedPath(StockPath):
    """transformers' layers around our attention, linear layers and head. It has no code for any one family."""

    name = "packed"

    def __init__(self, model: nn.Module, compiled: bool = False):
        super().__init__(model)
        self.compiled, self.kernels = compiled, Kernels(compiled)
        self.uses_flex = compiled and self.device.type == "cuda"  # it has no backward pass on CPU
        self.head = Head.of(model, self.kernels)
        self.decoder = model.get_decoder()
        self.config = model.config.get_text_config()
        self.longest, self.window = _rope_limit(self.config), getattr(self.config, "sliding_window", None)
        self.row_keys: Tensor | None = None
        self._prepare(torch.Generator().manual_seed(0))

    def _prepare(self, keys: torch.Generator) -> None:
        self.linears = [
            (parent, name, StandIn(module, partial(self._linear, Projection.of(module, keys))))
            for parent in self.layers.modules()
            for name, module in parent.named_children()
            if isinstance(module, LoraLayer) and Projection.supports(module)
        ]

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        return project(x, [projection], self.row_keys)[0]

    def sized(self, pack: Pack) -> Pack:
        if self.compiled:
            return padded(pack, padded_rows(len(pack)), max(2, len(pack.rows)))
        return padded(pack, len(pack) + -len(pack) % ALIGN, len(pack.rows))

    def arrays(self, pack: Pack, dropout: bool) -> dict[str, np.ndarray]:
        arrays = {"tokens": pack.tokens, "positions": pack.positions, "rows": pack.rows, "wanted": pack.wanted}
        if dropout:
            arrays["row keys"] = _row_keys(pack)
        return arrays | forest_arrays(pack, {None, self.window}) if self.uses_flex else arrays

    def _attention(self, pack: Pack, inputs: dict[str, Tensor]) -> Attention:
        return FlexForest(inputs) if self.uses_flex else TiledAttention(pack, self.device)

    def states(self, pack: Pack, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        if getattr(self.config, "attention_chunk_size", None):
            raise NotImplementedError("its attention is chunked")
        self.row_keys, attention, windows = inputs.get("row keys"), self._attention(pack, inputs), set()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
            windows.add(window)
            return attention(q, k, v, scale, window, cap)

        tokens, positions = inputs["tokens"][None], inputs["positions"][None]
        output = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
        if self.window and self.window not in windows:  # the model puts its window in a mask, which we skip
            self.longest = min(self.longest, self.window)
        return output.last_hidden_state[0, inputs["rows"]]

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            config = self.decoder.config
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "forest"
            for parent, name, linear in self.linears:
                replace_module(stack, parent, name, linear)
            for layer in self.layers if thrift.lean else ():
                if hasattr(getattr(layer, "mlp", None), "down_proj"):
                    replace_module(stack, layer, "mlp", StandIn(layer.mlp, partial(self._sliced, layer.mlp, thrift)))
            self._recompute_layers(stack, thrift)
            yield

    def _sliced(self, mlp: nn.Module, thrift: Thrift, x: Tensor) -> Tensor:
        def run(x: Tensor, row_keys: Tensor | None) -> Tensor:
            whole, self.row_keys = self.row_keys, row_keys
            try:
                return mlp(x)
            finally:
                self.row_keys = whole

        return thrift.rowwise(run, x[0], self.row_keys)[None]


class FusedPath(PackedPath):
    """Our own decoder layer, for the families that it is written for."""

    name = "fused"

    def _prepare(self, keys: torch.Generator) -> None:
        self.blocks = [Block(layer, self.kernels, keys) for layer in self.layers]

    def states(self, pack: Pack, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        x, rows = self.decoder.embed_tokens(inputs["tokens"]), inputs["rows"]
        cos, sin = (angles[0, :, None] for angles in self.decoder.rotary_emb(x, inputs["positions"][None]))
        shared = Pass(
            self._attention(pack, inputs), cos, sin.chunk(2, -1)[0].contiguous(), inputs.get("row keys"), thrift
        )
        for index, block in enumerate(self.blocks):
            x = thrift.run(index, block, x, shared, rows if block is self.blocks[-1] else None)
        return rms_norm(self.kernels, self.decoder.norm, x)

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        yield


def replace_module(stack: ExitStack, parent: nn.Module, name: str, module: nn.Module) -> None:
    stack.callback(parent.register_module, name, parent.get_submodule(name))
    parent.register_module(name, module)


def _row_keys(pack: Pack) -> np.ndarray:
    """For dropout: a random odd number for each token, from its example's seed and its position."""
    mixed = (pack.seeds << 32 | pack.positions).view(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(multiplier)
    return (mixed >> np.uint64(32)).astype(np.uint32).view(np.int32) | 1


def _rope_limit(config: Any) -> float:
    """Past this length some RoPE kinds change their frequencies, for the whole sequence and so for the whole pack."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
        elif settings.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def _forest_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, attend: Attention, **options: Any
) -> tuple[Tensor, None]:
    if mask is not None or options.get("s_aux") is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention has a mask or sinks of its own")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, scale, options.get("sliding_window"), options.get("softcap"))[None], None


AttentionInterface.register("forest", _forest_attention)
