"""A pack's routes, cut into chunks at fixed depths, for layers that hand a state from one chunk to the next.

Routes that agree to the end of a chunk share it, so a shared prefix is computed once and its state is forked. A chunk
in which they part is computed for each. With chunks of two, for the examples `a b c`, `a b d` and `e f`:

    level 0     a b         e f
    level 1     c .   d .              both start from the state after `a b`
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_kit.backend import Backend
from qlora_kit.packing import Pack

CHUNK = 64  # tokens. Work inside a chunk grows with it, and the states that are kept shrink.
ALIGN = 16  # of a block's length, so that few shapes occur


@dataclass
class Block:
    """Chunks of one level that are computed together."""

    span: slice  # its chunks' places in the level
    parents: Tensor  # their places in the level before
    rows: Tensor  # [chunks, length]. Padding is some other row, on which nothing depends.
    slots: Tensor  # of those, flattened: the ones that give a row its result
    results: Tensor  # and those rows

    def gather(self, x: Tensor, heads: int) -> Tensor:
        """[rows, some heads, width] -> [chunks x heads, length, width], in float32"""
        x = x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape).transpose(1, 2)
        x = x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1)
        return x.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 2)

    def add_gradient(self, total: Tensor, dx: Tensor) -> None:
        """Of `gather`."""
        dx = dx.view(len(self.rows), total.shape[1], -1, *dx.shape[1:])
        dx = dx.sum(2) if dx.shape[2] > 1 else dx[:, :, 0]
        dx = dx.transpose(1, 2).to(total.dtype, memory_format=torch.contiguous_format)
        total.index_add_(0, self.rows.flatten(), dx.flatten(0, 1))

    def write(self, y: Tensor, part: Tensor) -> None:
        part = (
            part.unflatten(0, (len(self.rows), -1)).transpose(1, 2).to(y.dtype, memory_format=torch.contiguous_format)
        )
        y.index_copy_(0, self.results, part.flatten(0, 1).index_select(0, self.slots))

    def read(self, dy: Tensor) -> Tensor:
        """The gradient of `write`."""
        part = dy.new_zeros(self.rows.numel(), *dy.shape[1:]).index_copy_(
            0, self.slots, dy.index_select(0, self.results)
        )
        part = part.unflatten(0, self.rows.shape).transpose(1, 2)
        return part.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)


def levels_of(pack: Pack, together: int, backend: Backend) -> list[list[Block]]:
    """Each level's blocks, of at most so many chunks."""
    levels, places_before = [], {-1: 0}
    has_result = np.zeros(len(pack), bool)
    for start in range(0, max(map(len, pack.routes)), CHUNK):
        reaching = [route for route in pack.routes if len(route) > start]
        by_last_row = {route[: start + CHUNK][-1]: route for route in reaching}
        routes = sorted(by_last_row.values(), key=len, reverse=True)
        blocks = []
        for first in range(0, len(routes), together):
            members = routes[first : first + together]
            chunks = [route[start : start + CHUNK] for route in members]
            rows = np.zeros((len(chunks), len(chunks[0]) + -len(chunks[0]) % ALIGN), np.int64)
            gives_result = np.zeros(rows.shape, bool)
            for index, chunk in enumerate(chunks):
                rows[index, : len(chunk)], gives_result[index, : len(chunk)] = chunk, ~has_result[chunk]
                has_result[chunk] = True
            parents = np.array([places_before[route[start - 1] if start else -1] for route in members])
            arrays = parents, rows, np.flatnonzero(gives_result), rows[gives_result]
            blocks.append(Block(slice(first, first + len(chunks)), *map(backend.upload, arrays)))
        levels.append(blocks)
        places_before = {route[: start + CHUNK][-1]: place for place, route in enumerate(routes)}
    return levels
