"""Frozen linear layers with their adapters, decompressed for one product at a time. LoRA's arithmetic is all here.

    y = x W' + s (x A') B'        dx = dy W + s (dy B) A        dA = s (dy B)' x        dB = s dy' (x A')

The backward pass decompresses W again, so no dense copy outlives its product. The adapter's term is written first
and the base product accumulates onto it. That saves a pass over y, and rounds once: PEFT rounds x W' first, which in
bfloat16 loses much of a small update. Layers that read the same x share one x A'. For a batch of experts, every
matrix has one more dimension in front.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class Factors:
    """An adapter: A is [rank, in], and B is [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float

    def merged_into(self, weight: Tensor) -> Tensor:
        """W + s B A, in float32."""
        merged = weight.to(torch.float32, copy=True)
        return _add_product(merged, self.b.detach().float(), self.a.detach().float(), alpha=self.scale)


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
    magnitudes: Tensor | None = None  # which only dora.py applies


def project(x: Tensor, projections: Sequence[Projection], row_keys: Tensor | None = None) -> list[Tensor]:
    """Each projection of x. `row_keys`, one a token, turn dropout on."""
    groups = [projections] if row_keys is None else [[projection] for projection in projections]  # a mask each
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    outputs = []
    for group in groups:
        trained = [p.factors.a for p in group if p.factors]  # so that autograd comes back here, whatever x needs
        outputs += _Project.apply(rows, group, row_keys if group[0].dropout else None, *trained)
    return outputs if x.dim() == 2 else [y.view(*x.shape[:-1], -1) for y in outputs]


class Kept(NamedTuple):
    """For the backward pass, besides x. Both A and x A' are those of all the group's adapters, side by side."""

    a: Tensor | None
    low: Tensor | None
    every_b: Sequence[Tensor]


def forward_of(x: Tensor, group: Sequence[Projection], row_keys: Tensor | None = None) -> tuple[list[Tensor], Kept]:
    every_a = [p.factors.a for p in group if p.factors]
    mask, boost = _dropped(group, row_keys)
    a, low, lows, every_b = None, None, [], []
    if every_a:
        a = _joined(every_a, -2).to(x.dtype)
        low = _product(x if mask is None else x * mask, a.mT)
        lows = _parted(low, group, -1)
    outputs = []
    for p in group:
        if p.factors:
            every_b.append(p.factors.b.to(x.dtype))
            y = _product(lows.pop(0), every_b[-1].mT)
            _add_product(y, x, p.weight(x.dtype).mT, beta=p.factors.scale * boost)
        else:
            y = _product(x, p.weight(x.dtype).mT)
        outputs.append(y if p.bias is None else y.add_(p.bias))
    return outputs, Kept(a, low, every_b)


def backward_of(
    x: Tensor | None,
    group: Sequence[Projection],
    kept: Kept,
    dys: Sequence[Tensor],
    needs_dx: bool = True,
    row_keys: Tensor | None = None,
) -> Tensor | None:
    """Adds dA and dB to the adapters' gradients, and returns dx."""
    dx = None
    if kept.a is not None:
        mask, boost = _dropped(group, row_keys)
        adapted = [(p.factors, dy) for p, dy in zip(group, dys, strict=True) if p.factors]
        dlows = []
        for (factors, dy), b, low in zip(adapted, kept.every_b, _parted(kept.low, group, -1), strict=True):
            dlows.append(_add_product(torch.empty_like(low), dy, b, beta=0, alpha=factors.scale * boost))
            add_gradient(factors.b, _product(low.mT, dy).mT, factors.scale * boost)
        dlow = _joined(dlows, -1)
        every_da = _product(dlow.mT, x if mask is None else x * mask)
        for (factors, _), da in zip(adapted, _parted(every_da, group, -2), strict=True):
            add_gradient(factors.a, da, 1)
        if needs_dx:
            dx = _product(dlow, kept.a) if mask is None else _product(dlow, kept.a).mul_(mask)
    if needs_dx:
        for p, dy in zip(group, dys, strict=True):
            dx = _product(dy, p.weight(dy.dtype)) if dx is None else _add_product(dx, dy, p.weight(dy.dtype))
    return dx


class _Project(torch.autograd.Function):
    """It adds to the adapters' `grad` itself, which casts, scales and adds in one operation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Sequence[Projection], row_keys: Tensor | None, *every_a: Tensor) -> Any:
        outputs, kept = forward_of(x, group, row_keys)
        ctx.group = group
        ctx.save_for_backward(x if every_a else None, row_keys, kept.a, kept.low, *kept.every_b)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        x, row_keys, a, low, *every_b = ctx.saved_tensors
        dx = backward_of(x, ctx.group, Kept(a, low, every_b), dys, ctx.needs_input_grad[0], row_keys)
        return dx, None, None, *[None] * len(every_b)


def _dropped(group: Sequence[Projection], row_keys: Tensor | None) -> tuple[Tensor | None, float]:
    """Which of x's elements the adapter sees, and the factor that makes up for the others."""
    dropout = group[0].dropout
    return (dropout.kept(row_keys), 1 / (1 - dropout.rate)) if dropout and row_keys is not None else (None, 1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a.mm(b) if a.dim() == 2 else a.bmm(b)


def _add_product(y: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """y = beta y + alpha a b, in place."""
    return (y.addmm_ if y.dim() == 2 else y.baddbmm_)(a, b, beta=beta, alpha=alpha)


def add_gradient(parameter: Tensor, gradient: Tensor, scale: float) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    parameter.grad.add_(gradient, alpha=scale)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _parted(joined: Tensor, group: Sequence[Projection], dim: int) -> list[Tensor]:
    ranks = [p.factors.a.shape[-2] for p in group if p.factors]
    return list(joined.split(ranks, dim)) if len(ranks) > 1 else [joined]
