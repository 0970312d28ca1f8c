"""A short causal convolution of each channel by itself, along the branches of a pack. Its weights are frozen.

For most rows, the rows just above are the tokens just before. Only the first few of each run look elsewhere: at their
ancestors, or past a root at nothing. Those are computed again, from gathered rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qlora_kit.backend import Backend
from qlora_kit.packing import Pack


@dataclass
class Seams:
    rows: Tensor
    sources: Tensor  # [seams, taps]: the rows that each one reads, oldest first
    exists: Tensor  # [seams, taps, 1]: false before a root

    @staticmethod
    def of(pack: Pack, taps: int, backend: Backend) -> "Seams":
        sources = np.full((len(pack), taps), -1)
        for route in pack.routes:
            sources[route] = np.lib.stride_tricks.sliding_window_view(
                np.pad(route, (taps - 1, 0), constant_values=-1), taps
            )
        above = np.arange(len(pack))[:, None] + np.arange(1 - taps, 1)
        rows = np.flatnonzero(((sources != above) | (sources < 0)).any(1))
        return Seams(*map(backend.upload, (rows, sources[rows].clip(0), sources[rows, :, None] >= 0)))


class Convolve(torch.autograd.Function):
    """x is [rows, channels], and the weight [taps, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, seams: Seams) -> Tensor:
        ctx.weight, ctx.seams = weight, seams
        y = x * weight[-1]
        for back in range(1, len(weight)):
            y[back:].addcmul_(x[:-back], weight[-1 - back])
        y.index_copy_(0, seams.rows, (x[seams.sources] * seams.exists * weight).sum(1))
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, seams = ctx.weight, ctx.seams
        at_seams, dy = dy[seams.rows], dy.index_fill(0, seams.rows, 0)
        dx = dy * weight[-1]
        for back in range(1, len(weight)):
            dx[:-back].addcmul_(dy[back:], weight[-1 - back])
        dx.index_add_(0, seams.sources.flatten(), (at_seams[:, None] * weight * seams.exists).flatten(0, 1))
        return dx, None, None, None
