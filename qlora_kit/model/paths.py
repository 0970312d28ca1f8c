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

from qlora_kit.model.attention import Attention, ForestAttention
from qlora_kit.model.base import decoder_layers
from qlora_kit.model.block import Block, Pass, normed
from qlora_kit.model.device import without_cudnn_attention
from qlora_kit.model.head import Head
from qlora_kit.model.kernels import Kernels
from qlora_kit.model.linear import Projection, project
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.tokens import TokenRows
from qlora_kit.model.varlen import run_arrays
from qlora_kit.packing import Pack, Size, padded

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
        self.dtype = model.get_input_embeddings().weight.dtype
        self.layers = decoder_layers(model)[1]
        self.head = Head(nn.Identity(), model.config.get_text_config().vocab_size, Kernels())
        self.dropouts = [m.lora_dropout for m in model.modules() if isinstance(m, LoraLayer)]

    def sized(self, pack: Pack) -> Pack:
        """The pack, padded to a size that suits this path's kernels."""
        return pack

    def arrays(self, pack: Pack, size: Size, dropout: bool) -> dict[str, np.ndarray]:
        """All that a pass reads on the device. `states` gets them as its `inputs`."""
        # The whole example, since some models' RoPE depends on its length.
        return {"tokens": pack.examples[0].ids.astype(np.int64), "rows": pack.rows, "wanted": pack.wanted}

    def states(self, pack: Pack, size: Size, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        tokens, rows = inputs["tokens"][None], inputs["rows"]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            return self.model(tokens, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(tokens, use_cache=False).logits[0, rows]

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(without_cudnn_attention())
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
        self.head = Head.of(model, self.kernels)
        self.decoder = model.get_decoder()
        self.config = model.config.get_text_config()
        self.longest = _rope_limit(self.config)
        self.row_keys: Tensor | None = None
        self.token_rows = TokenRows.of(model.get_input_embeddings())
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
        return padded(pack, len(pack) + -len(pack) % ALIGN, len(pack.rows))

    def arrays(self, pack: Pack, size: Size, dropout: bool) -> dict[str, np.ndarray]:
        arrays = {"tokens": pack.tokens, "positions": pack.positions, "rows": pack.rows, "wanted": pack.wanted}
        if dropout:
            arrays["row keys"] = _row_keys(pack)
        return arrays | run_arrays(pack, size)

    def states(self, pack: Pack, size: Size, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        if getattr(self.config, "attention_chunk_size", None):
            raise NotImplementedError("its attention is chunked")
        self.row_keys, attend = inputs.get("row keys"), ForestAttention(pack, size, inputs)
        tokens, positions = inputs["tokens"][None], inputs["positions"][None]
        output = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state[0, inputs["rows"]]

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            config = self.decoder.config
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "forest"
            self._embed_trained_rows(stack)
            for parent, name, linear in self.linears:
                replace_module(stack, parent, name, linear)
            for layer in self.layers if thrift.lean else ():
                if hasattr(getattr(layer, "mlp", None), "down_proj"):
                    replace_module(stack, layer, "mlp", StandIn(layer.mlp, partial(self._sliced, layer.mlp, thrift)))
            self._recompute_layers(stack, thrift)
            yield

    def _embed_trained_rows(self, stack: ExitStack) -> None:
        if self.token_rows:  # in the wrapper, whose hooks then still run
            wrapper = self.model.get_input_embeddings()
            replace_module(stack, wrapper, "token_adapter", StandIn(wrapper.token_adapter, self.token_rows.embed))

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

    def states(self, pack: Pack, size: Size, inputs: dict[str, Tensor], thrift: Thrift) -> Tensor:
        x, rows = self.decoder.embed_tokens(inputs["tokens"]), inputs["rows"]
        cos, sin = (angles[0, :, None] for angles in self.decoder.rotary_emb(x, inputs["positions"][None]))
        shared = Pass(
            ForestAttention(pack, size, inputs), cos, sin.chunk(2, -1)[0].contiguous(), inputs.get("row keys"), thrift
        )
        for index, block in enumerate(self.blocks):
            x = thrift.run(index, block, x, shared, rows if block is self.blocks[-1] else None)
        return normed(self.decoder.norm, x)

    @contextmanager
    def installed(self, pack: Pack, thrift: Thrift, dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            self._embed_trained_rows(stack)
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
