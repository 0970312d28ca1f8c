"""DoRA: an adapter that learns the length of each output's weights apart from their direction.

    y = m / |W + s B A| (x W' + s x A' B')

As in its paper and in PEFT, the length in the divisor gets no gradient. W + s B A itself is never made.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qlora_kit.kernels.linear import Projection, project


def project_with_magnitudes(x: Tensor, projections: Sequence[Projection], row_keys: Tensor | None) -> list[Tensor]:
    """As `project`, for layers of which some have magnitudes."""
    if row_keys is not None:
        return [_with_dropout(x, p, row_keys) for p in projections]
    directions = project(x, [p if p.magnitudes is None else replace(p, bias=None) for p in projections])
    results = []
    for p, y in zip(projections, directions, strict=True):
        if p.magnitudes is not None:
            y = _rescaled(y, p) if p.bias is None else _rescaled(y, p) + p.bias
        results.append(y)
    return results


def _with_dropout(x: Tensor, p: Projection, row_keys: Tensor) -> Tensor:
    """What the adapter doesn't see goes through the frozen layer as it is."""
    if p.magnitudes is None or not p.dropout:
        return project(x, [p], row_keys)[0]
    seen = x * p.dropout.kept(row_keys).view(x.shape) / (1 - p.dropout.rate)
    (adapted,), (frozen,) = project(seen, [replace(p, bias=None)]), project(x - seen, [replace(p, factors=None)])
    return _rescaled(adapted, p) + frozen


def _rescaled(y: Tensor, p: Projection) -> Tensor:
    """The factor is near one, where 16 bits would lose what it has learned. Its distance from one keeps that."""
    assert p.magnitudes is not None
    return torch.addcmul(y, y, (p.magnitudes / lengths(p, y.dtype) - 1).to(y.dtype))


@torch.no_grad()
def lengths(p: Projection, dtype: torch.dtype) -> Tensor:
    """For each row: |w + s b A|² = |w|² + 2 s b A w' + s² b A A' b'."""
    assert p.factors
    weight, a, b = p.weight(dtype), p.factors.a, p.factors.scale * p.factors.b
    frozen = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    return (frozen + (b * (2 * (weight @ a.T.to(dtype)) + b @ (a @ a.T))).sum(1)).sqrt()
