"""The values that a format can store. Each weight becomes a level, times its scale, plus its offset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from qlora_kit.backend import backend_of

CELLS = 2**13
FACTORS = tuple(torch.linspace(0.8, 1.1, 8).tolist())
OVERHANGS = (-0.4, 0.1, 0.6)  # in steps between levels: how far a block's outermost weight lies beyond the last level


class Levels:
    """A level's code is its place among `values`. The nearest is looked up, which is faster than any search."""

    def __init__(self, values: Tensor, device: torch.device):
        values = values.float().cpu()
        self.lowest, self.highest = float(values.min()), float(values.max())
        self._cells_in_unit = CELLS / (self.highest - self.lowest)
        middles = self.lowest + (torch.arange(CELLS) + 0.5) / self._cells_in_unit
        codes = (middles[:, None] - values).abs().argmin(1)
        self.values, self._codes, self._nearest = values.to(device), codes.byte().to(device), values[codes].to(device)

    def cells(self, x: Tensor, scales: Tensor) -> Tensor:
        """Where x / scales lies. With a scale of zero, any place will do."""
        places = (x * (self._cells_in_unit / scales)).sub_(self.lowest * self._cells_in_unit)
        return places.nan_to_num_().clamp_(0, CELLS - 1).int()

    def nearest(self, cells: Tensor) -> Tensor:
        return self._nearest.index_select(0, cells.flatten()).view(cells.shape)

    def codes(self, cells: Tensor) -> Tensor:
        return self._codes.index_select(0, cells.flatten()).view(cells.shape)


@dataclass
class Grid:
    levels: Levels
    scales: Tensor  # for each weight: [out, in]
    offsets: Tensor | None = None

    def values(self, codes: Tensor) -> Tensor:
        scaled = self.levels.values.index_select(0, codes.flatten().int()).view(codes.shape).mul_(self.scales)
        return scaled if self.offsets is None else scaled.add_(self.offsets)


def best_scales(
    weight: Tensor,
    importance: Tensor,
    size: int,
    levels: Levels,
    storable: Callable[[Tensor], Tensor],
    factors: Sequence[float] = FACTORS,
    is_signed: bool = False,
) -> Tensor:
    """For each block of `size` weights, the scale that loses least, when each column's error counts by its importance.

    The candidates are the scale that just holds the block, times each factor, and then made `storable`.
    """
    blocks, counts = weight.reshape(-1, size), importance.expand(weight.shape).reshape(-1, size)
    smallest, largest = blocks.aminmax(dim=1)
    if is_signed:  # the weight of the largest magnitude gets the lowest level, which is the largest in magnitude
        holding = torch.where(-smallest > largest, smallest, largest) / levels.lowest
    else:
        holding = torch.maximum(smallest / levels.lowest, largest / levels.highest)
    candidates = torch.stack([storable(holding * factor) for factor in factors])
    losses = torch.empty_like(candidates)
    for part in _parts(blocks):
        for scales, loss in zip(candidates[:, part, None], losses[:, part], strict=True):
            errors = levels.nearest(levels.cells(blocks[part], scales)).mul_(scales).sub_(blocks[part])
            torch.sum(errors.square_().mul_(counts[part]), 1, out=loss)
    return candidates.gather(0, losses.argmin(0, keepdim=True))[0]


def best_ranges(weight: Tensor, importance: Tensor, size: int, levels: Levels) -> tuple[Tensor, Tensor]:
    """The same for even levels from zero up, with a scale and an offset. No offset is above zero."""
    blocks, counts = weight.reshape(-1, size), importance.expand(weight.shape).reshape(-1, size)
    found = torch.cat([_best_lines(blocks[part], counts[part], levels.highest) for part in _parts(blocks)], 1)
    return found[0, :, 0], found[1, :, 0]


def _best_lines(blocks: Tensor, counts: Tensor, top: float) -> Tensor:
    """Each candidate range gives codes, and a weighted line through those gives the scale and the offset."""
    shares = counts / counts.sum(1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (shares * values).sum(1, keepdim=True)

    def codes(scale: Tensor, offset: Tensor) -> Tensor:
        return ((blocks - offset) / scale).nan_to_num_().round_().clamp_(0, top)

    low, high, middle = blocks.amin(1, keepdim=True).clamp(max=0), blocks.amax(1, keepdim=True), mean(blocks)
    lines, losses = [], []
    for below, above in product(OVERHANGS, repeat=2):
        step = (high - low) / (top + below + above)
        first = codes(step, low + below * step)
        offset = (middle - _slope(first, blocks, mean) * mean(first)).clamp_(max=0)
        scale = (mean(first * (blocks - offset)) / mean(first.square())).nan_to_num_(0, 0, 0).clamp_(min=0)
        lines.append(torch.stack([scale, offset]))
        losses.append(mean((codes(scale, offset) * scale + offset - blocks).square_()))
    best = torch.stack(losses).argmin(0)
    return torch.stack(lines).take_along_dim(best[None, None], 0)[0]


def _slope(x: Tensor, y: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
    centred = x - mean(x)
    return mean(centred * y) / mean(centred.square()).clamp_(min=1e-6)


def _parts(blocks: Tensor) -> list[slice]:
    """Of a size that stays in a CPU's cache."""
    step = max(1, (backend_of(blocks.device).cache_elements or 2**26) // 4 // blocks.shape[1])
    return [slice(start, start + step) for start in range(0, len(blocks), step)]


def for_each_weight(by_block: Tensor, shape: torch.Size) -> Tensor:
    return by_block.float().reshape(-1, 1).expand(-1, shape.numel() // by_block.numel()).reshape(shape)
