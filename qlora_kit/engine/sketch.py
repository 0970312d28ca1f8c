"""A model without its weights, which runs on the host in no time.

Its own code runs, but its linear layers, embeddings and experts are hollow: they give made-up numbers of the right
shape. That is enough to see how a family's layers are put together and what they keep in memory, before any weights
are downloaded, and with no knowledge of the family.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qlora_kit.backend import backend_of
from qlora_kit.engine.standins import configs_of
from qlora_kit.kernels.mixers import Forest
from qlora_kit.packing import Example, build_pack
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import blank_towers, decoder_layers, decoder_of


def made_up(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """The same for the same shape. Some are near zero and some in the hundreds, so that any bend or limit shows."""
    noise = torch.randn(*shape, generator=torch.Generator().manual_seed(0))
    return (10 * noise**3).to(dtype)


class Keeping(torch.autograd.Function):
    """Gives a result that it hasn't computed, and keeps what a real kernel would for the backward pass."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, on_backward: Any, *kept: Tensor) -> Tensor:
        ctx.on_backward = on_backward
        ctx.save_for_backward(*kept)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        gradients = [torch.zeros_like(x) if is_wanted else None for x, is_wanted in wanted]
        if ctx.on_backward:
            ctx.on_backward()
        return None, None, *gradients


@dataclass
class Manner:
    """How the hollow modules behave."""

    dtype: torch.dtype
    has_values: bool = False  # or gives zeros, which is faster
    is_peft: bool = False  # PEFT's own layers compute the adapter's term in float32, on a copy of the input

    def numbers(self, *shape: int) -> Tensor:
        return made_up(shape, self.dtype) if self.has_values else torch.zeros(shape, dtype=self.dtype)


class Hollow(nn.Module):
    def __init__(self, module: nn.Module, manner: Manner):
        super().__init__()
        self.__dict__.update({name: value for name, value in vars(module).items() if not name.startswith("_")})
        self.manner, self.shapes = manner, {name: p.shape for name, p in module.named_parameters(recurse=False)}
        self.bias = None
        for name, shape in self.shapes.items():  # for code that reads them
            setattr(self, name, torch.zeros((), dtype=manner.dtype).expand(shape))

    def extra_repr(self) -> str:
        return str(self.shapes)


class HollowLinear(Hollow):
    def forward(self, x: Tensor) -> Tensor:
        width = getattr(self, "nf", None) or self.out_features  # `nf` is GPT-2's name for it
        y = self.manner.numbers(*x.shape[:-1], width)
        if self.manner.is_peft:
            return y + Keeping.apply(y.float(), None, x.float()).to(y.dtype)
        return Keeping.apply(y, None, x)


class HollowEmbedding(Hollow):
    def forward(self, ids: Tensor | tuple[int, ...], *others: Any, **options: Any) -> Tensor:
        """A table of positions may be given only a shape."""
        return self.manner.numbers(*getattr(ids, "shape", ids), self.embedding_dim)


class HollowExperts(Hollow):
    """It takes the memory that kernels/experts.py does. Llama 4 gives it a row for each expert and token."""

    def __init__(self, module: nn.Module, manner: Manner, padding: float):
        super().__init__(module, manner)
        self.padding = padding

    def forward(self, x: Tensor, chosen: Tensor | None = None, *others: Tensor, **options: Any) -> Tensor:
        up = next(shape for shape in self.shapes.values() if len(shape) == 3)
        width, inner = x.shape[-1], up[1:].numel() // x.shape[-1]
        slots = len(x) if chosen is None else int(chosen.numel() * (1 + self.padding))

        def in_backward() -> list[Tensor]:
            """A gradient for each slot, and what the largest batch needs."""
            return [self.manner.numbers(slots, width), self.manner.numbers(len(x), 2 * width + 3 * inner)]

        kept = self.manner.numbers(slots, inner if hasattr(self, "has_gate") else 2 * inner + width)
        return Keeping.apply(self.manner.numbers(*x.shape), in_backward, x, kept)


@dataclass
class Call:
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


def single_run(rows: int) -> Forest:
    """For a pass over a sketch."""
    pack = build_pack([Example(np.zeros(rows + 1, np.int32), np.arange(rows + 1) > 0)])
    return Forest(pack, backend_of("cpu"))


class Sketch:
    """Its modules have the model's names."""

    def __init__(self, base: Base, manner: Manner):
        self.model = deepcopy(base.skeleton).eval()
        self.is_text = base.is_text
        self.decoder, self.stack = decoder_of(self.model), decoder_layers(self.model)[0]
        self.configs, self.last_position = configs_of(self.decoder), base.context - 1
        if base.needs_eager_attention:
            self.model.set_attn_implementation("eager")
        for name, module in self._text_modules():
            is_router = "router" in name and type(module) is not nn.Linear  # it gives more than a product
            if isinstance(module, nn.Linear | Conv1D) and not (is_router or any(module.children())):
                self.model.set_submodule(name, HollowLinear(module, manner))
            elif isinstance(module, nn.Embedding):
                self.model.set_submodule(name, HollowEmbedding(module, manner))
            elif name.endswith("experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
                self.model.set_submodule(name, HollowExperts(module, manner, base.backend.expert_padding / 2))
            elif manner.has_values and isinstance(vars(module).get("chunk_size"), int):
                module.chunk_size = 4  # or a scan pads our few tokens to hundreds
        blank_towers(self.model, base.towers, torch.zeros((), dtype=manner.dtype))
        self._fill_small_tensors(manner.dtype)

    def _text_modules(self) -> list[tuple[str, nn.Module]]:
        return [(name, module) for name, module in self.model.named_modules() if self.is_text(name)]

    def _fill_small_tensors(self, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        for _, module in self._text_modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                values = torch.rand(parameter.shape, generator=generator) + 0.5
                module.register_parameter(name, nn.Parameter(values.to(dtype), False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, (torch.rand(buffer.shape, generator=generator) + 0.5).to(buffer.dtype))

    @torch.no_grad()
    def trace(self, names: Iterable[str], positions: list[int]) -> dict[str, Call]:
        """One forward pass, and the last call in it of each of the named modules."""
        calls = {}

        def note(
            name: str, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], result: Any
        ) -> None:
            calls[name] = Call(arguments, options, result)

        with ExitStack() as stack:
            for name in names:
                stack.enter_context(
                    self.model.get_submodule(name).register_forward_hook(partial(note, name), with_kwargs=True)
                )
            ids = torch.zeros(1, len(positions), dtype=torch.long)
            self.decoder(input_ids=ids, position_ids=torch.tensor([positions]), use_cache=False)
        return calls
