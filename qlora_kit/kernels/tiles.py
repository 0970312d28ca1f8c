"""Attention over a pack's forest, in tiles of consecutive rows: on a CPU, and wherever no fused kernel serves.

The keys that a tile can see are the ancestors of its first row, and its own rows. So the work follows the lengths of
the examples and not that of the pack, and no mask is larger than a tile. Weights are computed again in the backward
pass, not kept. Tensors are [rows, heads, width].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qlora_kit.backend import Backend
from qlora_kit.kernels.weighing import Reach, Weighing
from qlora_kit.packing import Pack


@dataclass
class Tile:
    rows: slice
    keys: slice | Tensor
    bias: Tensor  # [rows, 1, n]: 0 or -inf for the last n keys; all rows see the keys before those

    def seen(self, x: Tensor) -> Tensor:
        return x[:, self.keys] if isinstance(self.keys, slice) else x.index_select(1, self.keys)


class TiledAttention:
    def __init__(self, pack: Pack, backend: Backend):
        self.pack, self.backend, self.size = pack, backend, backend.tile_rows
        self.tiles: dict[Reach, list[Tile]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor:
        reach = weighing.reach
        if reach not in self.tiles:
            self.tiles[reach] = [self._tile(rows, reach) for rows in self._spans()]
        return _Attend.apply(q, k, v, self.tiles[reach], TileKernel(self.backend, weighing))

    def _spans(self) -> list[slice]:
        """Tiles end where a branch does, unless that leaves them very short."""
        branches = [*(np.flatnonzero(np.diff(self.pack.positions) != 1) + 1).tolist(), len(self.pack)]
        spans: list[slice] = []
        start = 0
        for end in branches:
            if end - start >= self.size // 2 or end == len(self.pack):
                edges = np.linspace(start, end, max(1, round((end - start) / self.size)) + 1).astype(int).tolist()
                spans += map(slice, edges, edges[1:])
                start = end
        return spans

    def _tile(self, rows: slice, reach: Reach) -> Tile:
        ends, positions = self.pack.subtree_end, self.pack.positions
        keys = np.flatnonzero(ends[: rows.stop] > rows.start)
        is_seen_by_all = (keys <= rows.start) & (ends[keys] >= rows.stop)
        if reach.window:
            is_near = positions[keys] > positions[rows].min() - reach.window
            keys, is_seen_by_all = keys[is_near], np.zeros(is_near.sum(), bool)
        masked, queries = keys[is_seen_by_all.sum() :], np.arange(rows.start, rows.stop)[:, None]
        sees = (masked <= queries) & (queries < ends[masked])
        sees &= reach.covers(positions[queries], positions[masked])
        bias = self.backend.upload(np.where(sees, np.float32(0), np.float32(-np.inf))[:, None])
        is_run = keys[-1] - keys[0] + 1 == len(keys)
        return Tile(rows, slice(int(keys[0]), rows.stop) if is_run else self.backend.upload(keys), bias)


class TileKernel:
    """softmax(cap(scale q k') + bias) v by batched products, in float32 like the fused kernels' inner sums.

    Some models have scores in the hundreds, which bfloat16 would round too coarsely.
    The query heads that share a key head are folded into the rows: q is [key heads, rows x group, width].
    """

    def __init__(self, backend: Backend, weighing: Weighing):
        self.backend, self.product = backend, backend.batched_product
        self.scale, self.cap, self.sinks = weighing.scale, weighing.cap, weighing.sinks

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor | None]:
        scores, bend = self.product(q * self.scale, k.mT), None
        if self.cap:
            bend = scores.div_(self.cap).tanh_().square().neg_().add_(1)
            scores.mul_(self.cap)
        scores.unflatten(1, (len(bias), -1))[..., k.shape[1] - bias.shape[-1] :].add_(bias)
        if self.sinks is None:
            return torch.softmax(scores, -1, out=scores), bend
        sinks = self.sinks.float().view(len(q), 1, -1).expand(-1, len(bias), -1).reshape(len(q), -1, 1)
        share = torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
        return torch.softmax(scores, -1, out=scores).mul_(share), bend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return self.product(self._weights(q, k, bias)[0], v)

    def backward(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        weights, bend = self._weights(q, k, bias)
        dscores = self.product(dy * self.scale, v.mT)
        torch._softmax_backward_data(dscores, weights, -1, weights.dtype, grad_input=dscores)
        dscores = dscores if bend is None else dscores.mul_(bend)
        return self.product(dscores, k), self.product(dscores.mT, q), self.product(weights.mT, dy)


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """[rows, heads, width] -> [key heads, rows x group, width]"""
    x = x.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return x.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile], kernel: TileKernel) -> Tensor:
        ctx.tiles, ctx.kernel = tiles, kernel
        ctx.save_for_backward(q, k, v)
        y = q.new_empty(len(q), k.shape[1], q.shape[1] // k.shape[1], v.shape[2])
        k, v = (_by_key_head(x, k.shape[1]) for x in (k, v))
        with kernel.backend.reading_factors_as(q.dtype):
            for t in tiles:
                part = kernel.forward(_by_key_head(q[t.rows], len(k)), t.seen(k), t.seen(v), t.bias)
                y[t.rows] = part.unflatten(1, (len(t.bias), -1)).transpose(0, 1)
        return y.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        q, k, v = ctx.saved_tensors
        dq = q.new_empty(q.shape).unflatten(1, (k.shape[1], -1))
        k, v = (_by_key_head(x, k.shape[1]) for x in (k, v))
        dk, dv = (torch.zeros_like(x) for x in (k, v))
        with ctx.kernel.backend.reading_factors_as(q.dtype):
            for t in ctx.tiles:
                rows = (_by_key_head(x[t.rows], len(k)) for x in (dy, q))
                part, *by_key = ctx.kernel.backward(*rows, t.seen(k), t.seen(v), t.bias)
                dq[t.rows] = part.unflatten(1, (len(t.bias), -1)).transpose(0, 1)
                for total, addend in zip((dk, dv), by_key, strict=True):
                    if isinstance(t.keys, slice):
                        total[:, t.keys] += addend
                    else:
                        total.index_add_(1, t.keys, addend)
        dk, dv = (x.transpose(0, 1).to(dq.dtype, memory_format=torch.contiguous_format) for x in (dk, dv))
        return dq.flatten(1, 2), dk, dv, None, None
