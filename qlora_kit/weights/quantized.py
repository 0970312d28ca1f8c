"""Weights in a stored format, and the linear layers that hold them. All other code sees only `QuantizedWeight`."""

__lazy_modules__ = ["bitsandbytes.functional", "bitsandbytes.nn"]

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qlora_kit.kernels.linear import Projection, project

Tensors = dict[str, Tensor]  # one layer's, by their names inside it: weight, weight_scale, ...
Decoder = Callable[[Tensors], Tensor]


class QuantizedWeight(ABC):
    @property
    @abstractmethod
    def nbytes(self) -> int:
        """In this process, constants included."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Made anew at each call, in the format's own floating-point type."""

    def as_attribute(self) -> Tensor:
        """What code gets that reads a layer's `weight`."""
        return self.dense()

    def in_place_of(self, linear: nn.Module) -> nn.Module:
        """A layer with this weight, and with the bias and number format of a plain one."""
        return QuantizedLinear(self, linear)


class FourBit(QuantizedWeight):
    """bitsandbytes' NF4 or FP4."""

    def __init__(self, packed: Tensor, state: QuantState):
        self.packed, self.state = packed, state

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + constant_bytes(self.state)

    def dense(self) -> Tensor:
        return dequantize_4bit(self.packed, self.state)

    def whole(self) -> AbstractContextManager["FourBit"]:
        """As a sharded one has it."""
        return nullcontext(self)

    def in_place_of(self, linear: nn.Module) -> nn.Module:
        """bitsandbytes' own layer, which has a faster product for one token, and is the probe's reference."""
        state = self.state
        layer = Linear4bit(state.shape[1], state.shape[0], False, linear.weight.dtype, device="meta")
        settings = (state.blocksize, state.nested, state.quant_type, self.packed.dtype)
        layer.weight = Params4bit(self.packed, False, state, *settings, module=layer, bnb_quantized=True)
        layer.bias, layer.quant_state, layer.quantized = linear.bias, state, self
        layer.support_avx512bf16_for_cpu = False  # or an eval-mode forward repacks the weight, for good
        return layer


def constant_bytes(state: QuantState) -> int:
    return state.absmax.nbytes + (state.state2.absmax.nbytes if state.nested else 0)


class Encoded(QuantizedWeight):
    """A checkpoint's own tensors, and the library's function that decodes them."""

    def __init__(self, tensors: Tensors, decode: Decoder):
        self.tensors, self.decode = tensors, decode

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def dense(self) -> Tensor:
        return self.decode(dict(self.tensors))


class QuantizedLinear(nn.Linear):
    """To PEFT it is an ordinary linear layer."""

    def __init__(self, quantized: QuantizedWeight, like: nn.Module):
        out_features, in_features = like.weight.T.shape if isinstance(like, Conv1D) else like.weight.shape
        super().__init__(in_features, out_features, bias=False, device="meta")
        del self.weight
        self.quantized, self.bias, self.dtype = quantized, like.bias, like.weight.dtype
        self.blank: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "quantized" in vars(self):
            return self.quantized.as_attribute().to(self.dtype) if self.blank is None else self.blank
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, [frozen_projection(self)])[0]


@contextmanager
def shapes_only(model: nn.Module, device: torch.device) -> Iterator[None]:
    """PEFT reads each layer's `weight` a dozen times for its shape and device. That need not decompress it."""
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    for layer in layers:
        layer.blank = torch.zeros((), dtype=layer.dtype, device=device).expand(layer.out_features, layer.in_features)
    try:
        yield
    finally:
        for layer in layers:
            layer.blank = None


def quantized_weight(layer: nn.Module) -> QuantizedWeight | None:
    return vars(layer).get("quantized")


def is_linear(layer: nn.Module) -> bool:
    """Whether it is exactly x W' + b. A subclass of a plain layer may compute anything."""
    return type(layer) in (nn.Linear, Conv1D) or quantized_weight(layer) is not None


def outputs_of(layer: nn.Module) -> int:
    return layer.nf if isinstance(layer, Conv1D) else layer.out_features


def dense_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if quantized := quantized_weight(layer):
        return quantized.dense().to(dtype)
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).to(dtype)


def frozen_projection(layer: nn.Module) -> Projection:
    return Projection(lambda dtype: dense_weight(layer, dtype), layer.bias)


def stored_size(model: nn.Module) -> tuple[int, int]:
    """The bytes that the frozen weights really take: the quantized ones, and all the others."""
    quantized = sum(weight.nbytes for weight in map(quantized_weight, model.modules()) if weight)
    quantized += sum(stack.nbytes for module in model.modules() for stack in vars(module).get("stacks", {}).values())
    frozen = [p for p in model.parameters() if not (p.requires_grad or isinstance(p, Params4bit))]
    plain = sum(p.nbytes for p in frozen if p.numel() == 1 or any(p.stride()))  # blanks take nothing
    return quantized, plain
