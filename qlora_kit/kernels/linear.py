"""Frozen linear layers with their adapters, decompressed for one product at a time. LoRA's arithmetic is all here.

    y = x W' + s (x A') B'        dx = dy W + s (dy B) A        dA = s (dy B)' x        dB = s dy' (x A')

The backward pass decompresses W again, so no dense copy outlives its product. The adapter's term is written first
and the base product accumulates onto it, which saves a pass over y. Layers that read the same x share one x A'.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass
class Factors:
    """An adapter: A is [rank, in], and B is [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float

    def merged_into(self, weight: Tensor) -> Tensor:
        """W + s B A, in float32."""
        return torch.addmm(weight.float(), self.b.detach().float(), self.a.detach().float(), alpha=self.scale)


@dataclass
class Dropout:
    """Of an adapter's input. The top bits of a product of two random odd numbers are uniform, so a mask can be a
    function of (token, column) alone: the same in any pack and when recomputed, and never stored."""

    rate: float
    column_keys: Tensor

    def kept(self, row_keys: Tensor) -> Tensor:
        return row_keys[:, None] * self.column_keys >= int((self.rate - 0.5) * 2**32)


@dataclass
class Projection:
    weight: Callable[[torch.dtype], Tensor]  # gives W, as [out, in]
    bias: Tensor | None = None
    factors: Factors | None = None
    dropout: Dropout | None = None


def project(x: Tensor, projections: Sequence[Projection], row_keys: Tensor | None = None) -> list[Tensor]:
    """Each projection of x. `row_keys`, one a token, turn dropout on."""
    groups = [projections] if row_keys is None else [[projection] for projection in projections]  # a mask each
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    outputs = []
    for group in groups:
        trained = [p.factors.a for p in group if p.factors]  # so that autograd comes back here, whatever x needs
        outputs += _Project.apply(rows, group, row_keys if group[0].dropout else None, *trained)
    return outputs if x.dim() == 2 else [y.view(*x.shape[:-1], -1) for y in outputs]


class _Project(torch.autograd.Function):
    """It adds to the adapters' `grad` itself, which casts, scales and adds in one operation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Sequence[Projection], row_keys: Tensor | None, *every_a: Tensor) -> Any:
        dropout = None if row_keys is None else group[0].dropout
        ctx.group, ctx.dropout, ctx.ranks = group, dropout, [a.shape[0] for a in every_a]
        ctx.boost = 1 / (1 - dropout.rate) if dropout else 1
        a, low, lows, every_b = None, None, [], []
        if every_a:
            a = _joined(every_a, 0).to(x.dtype)
            low = linear(x * dropout.kept(row_keys) if dropout else x, a)
            lows = _parted(low, ctx.ranks, 1)
        outputs = []
        for p in group:
            if p.factors:
                every_b.append(p.factors.b.to(x.dtype))
                y = linear(lows.pop(0), every_b[-1])
                y.addmm_(x, p.weight(x.dtype).T, beta=p.factors.scale * ctx.boost)
            else:
                y = linear(x, p.weight(x.dtype))
            outputs.append(y if p.bias is None else y.add_(p.bias))
        ctx.save_for_backward(x if every_a else None, low, row_keys, a, *every_b)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        dx = _backward_through_adapters(ctx, dys) if ctx.ranks else None
        if ctx.needs_input_grad[0]:
            for p, dy in zip(ctx.group, dys, strict=True):
                dx = dy @ p.weight(dy.dtype) if dx is None else dx.addmm_(dy, p.weight(dy.dtype))
        return dx, None, None, *[None] * len(ctx.ranks)


def _backward_through_adapters(ctx: Any, dys: Sequence[Tensor]) -> Tensor | None:
    """Adds dA and dB to the adapters' gradients, and returns their part of dx."""
    x, low, row_keys, a, *every_b = ctx.saved_tensors
    adapted = [(p.factors, dy) for p, dy in zip(ctx.group, dys, strict=True) if p.factors]
    dlows = []
    for (factors, dy), b, own_low in zip(adapted, every_b, _parted(low, ctx.ranks, 1), strict=True):
        scale = factors.scale * ctx.boost
        dlows.append(torch.addmm(own_low, dy, b, beta=0, alpha=scale))  # `own_low` gives only the shape
        add_gradient(factors.b, dy.T @ own_low, scale)
    dlow = _joined(dlows, 1)
    kept = ctx.dropout.kept(row_keys) if ctx.dropout else None
    every_da = dlow.T @ (x if kept is None else x * kept)
    for (factors, _), da in zip(adapted, _parted(every_da, ctx.ranks, 0), strict=True):
        add_gradient(factors.a, da, 1)
    if not ctx.needs_input_grad[0]:
        return None
    return dlow @ a if kept is None else (dlow @ a).mul_(kept)


def add_gradient(parameter: Tensor, gradient: Tensor, scale: float) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    parameter.grad.add_(gradient, alpha=scale)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _parted(joined: Tensor, ranks: list[int], dim: int) -> list[Tensor]:
    return list(joined.split(ranks, dim)) if len(ranks) > 1 else [joined]
