"""Frozen linear layers with their adapters, decompressed for one product at a time.

    y = x W' + s (x A') B'        dx = dy W + s (dy B) A        dA = s (dy B)' x        dB = s dy' (x A')

The backward pass decompresses W again, so no dense copy outlives its product. The adapter's term is written first
and the base product accumulates onto it, which saves a pass over y. Layers that read the same x share one x A'.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from qlora_kit.model.formats import Decoder, Tensors


class CompressedLinear(nn.Linear):
    """A linear layer that stays in its checkpoint's format. To PEFT it is an ordinary one."""

    def __init__(self, like: nn.Linear, tensors: Tensors, decode: Decoder):
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = like.in_features, like.out_features, like.bias
        self.dtype, self.decode = like.weight.dtype, decode
        self.shape = {name: tensors[name] for name in tensors.keys() & {"weight_shape"}}  # read on the host
        self.stored = nn.ParameterDict(
            {name: nn.Parameter(tensors[name].to(like.weight.device), False) for name in tensors.keys() - self.shape}
        )

    def decompress(self) -> Tensor:
        return self.decode({**self.stored, **self.shape}).to(self.dtype)

    @property
    def weight(self) -> Tensor:
        return self.decompress()

    def forward(self, x: Tensor) -> Tensor:
        return project(x, [Projection(self)])[0]


def dense_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if isinstance(layer, Linear4bit):
        return dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
    if isinstance(layer, CompressedLinear):
        return layer.decompress().to(dtype)
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).to(dtype)


@dataclass
class Projection:
    base: nn.Module
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    column_keys: Tensor | None = None

    @staticmethod
    def supports(module: nn.Module) -> bool:
        if isinstance(module, LoraLayer):
            is_plain = not (module.lora_variant or module.lora_bias.get("default") or hasattr(module, "parameter_name"))
            return is_plain and Projection.supports(module.base_layer)
        return type(module) in (nn.Linear, Linear4bit, Conv1D) or isinstance(module, CompressedLinear)

    @classmethod
    def of(cls, module: nn.Module, keys: torch.Generator) -> "Projection":
        if not cls.supports(module):
            raise NotImplementedError(f"{type(module).__name__} is not a plain linear layer")
        if not isinstance(module, LoraLayer) or module.disable_adapters:
            return cls(getattr(module, "base_layer", module))
        a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
        column_keys = torch.randint(-(2**31), 2**31, a.shape[1:], generator=keys, dtype=torch.int32).to(a.device) | 1
        dropout = getattr(module.lora_dropout["default"], "p", 0.0)
        return cls(module.base_layer, a, b, module.scaling["default"], dropout, column_keys)

    def kept(self, row_keys: Tensor) -> Tensor:
        """The dropout mask. The top bits of a product of two random odd numbers are uniform, so it is a function of
        (token, column) alone: the same in any pack and when recomputed, and never stored."""
        return row_keys[:, None] * self.column_keys >= int((self.dropout - 0.5) * 2**32)


def project(x: Tensor, projections: Sequence[Projection], row_keys: Tensor | None = None) -> list[Tensor]:
    """Each projection of x. `row_keys`, one a token, turn dropout on."""
    groups = [projections] if row_keys is None else [[projection] for projection in projections]  # a mask each
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    outputs = []
    for group in groups:
        adapters = [p.a for p in group if p.a is not None]  # so that autograd comes back here, whatever x needs
        outputs += _Project.apply(rows, group, row_keys if group[0].dropout else None, *adapters)
    return outputs if x.dim() == 2 else [y.view(*x.shape[:-1], -1) for y in outputs]


def _stacked(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _parts(stacked: Tensor, ranks: list[int], dim: int) -> list[Tensor]:
    return list(stacked.split(ranks, dim)) if len(ranks) > 1 else [stacked]


class _Project(torch.autograd.Function):
    """It adds the adapters' gradients to their `grad` itself, which casts, scales and adds them in one operation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Sequence[Projection], row_keys: Tensor | None, *a_list: Tensor) -> Any:
        ctx.group, ctx.ranks = group, [a.shape[0] for a in a_list]
        ctx.boost = 1 if row_keys is None else 1 / (1 - group[0].dropout)
        a, low, lows, b_list = None, None, [], []
        if a_list:
            a = _stacked(a_list, 0).to(x.dtype)
            low = linear(x if row_keys is None else x * group[0].kept(row_keys), a)
            lows = _parts(low, ctx.ranks, 1)
        outputs = []
        for p in group:
            if p.b is None:
                y = linear(x, dense_weight(p.base, x.dtype))
            else:
                b_list.append(p.b.to(x.dtype))
                y = linear(lows.pop(0), b_list[-1])
                y.addmm_(x, dense_weight(p.base, x.dtype).T, beta=p.scale * ctx.boost)
            outputs.append(y if p.base.bias is None else y.add_(p.base.bias))
        ctx.save_for_backward(x if a_list else None, low, row_keys, a, *b_list)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        x, low, row_keys, a, *b_list = ctx.saved_tensors
        dx = None
        if b_list:
            adapted = [(p, dy) for p, dy in zip(ctx.group, dys, strict=True) if p.a is not None]
            dlows = []
            for (p, dy), b, part in zip(adapted, b_list, _parts(low, ctx.ranks, 1), strict=True):
                dlows.append(torch.addmm(part, dy, b, beta=0, alpha=p.scale * ctx.boost))  # `part` gives only the shape
                _add_gradient(p.b, dy.T @ part, p.scale * ctx.boost)
            dlow, kept = _stacked(dlows, 1), None if row_keys is None else ctx.group[0].kept(row_keys)
            das = dlow.T @ (x if kept is None else x * kept)
            for (p, _), da in zip(adapted, _parts(das, ctx.ranks, 0), strict=True):
                _add_gradient(p.a, da, 1)
            if ctx.needs_input_grad[0]:
                dx = dlow @ a if kept is None else (dlow @ a).mul_(kept)
        if ctx.needs_input_grad[0]:
            for p, dy in zip(ctx.group, dys, strict=True):
                dx = (
                    dy @ dense_weight(p.base, dy.dtype) if dx is None else dx.addmm_(dy, dense_weight(p.base, dy.dtype))
                )
        return dx, None, None, *[None] * len(b_list)


def _add_gradient(parameter: Tensor, gradient: Tensor, scale: float) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    parameter.grad.add_(gradient, alpha=scale)
