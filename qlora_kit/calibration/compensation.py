"""Rounding a matrix so that its results change least, rather than its weights.

A layer's inputs are X in the exact model, and Z once the layers before it are rounded. We want the Q on the grid with
the least

    |X W' - Z Q'|² + damping |Q - W|²

Off the grid, the best Q is W + W (X - Z)' Z / H, where H = Z' Z + damping. That is the aim: it makes up for the earlier
layers' errors. With H = L L' and L lower triangular, what is left is |(aim - Q) L|². So columns are rounded from the
last, and each first takes on what it can of the errors so far. This is GPTQ's error compensation. Those with the most
energy go first, since they then have the most others to help them.

Columns go in blocks, without compensation inside a block. A matrix takes about STEPS of them, whatever its width.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from qlora_kit.backend import backend_of
from qlora_kit.calibration.grids import Grid

STEPS = 96
ROWS_AT_A_TIME = 2048


class Compensation:
    """What the inputs say, for any matrix that reads them. Inside, columns are in rising order of their energy."""

    def __init__(self, exact: Tensor, rounded: Tensor, weights: Tensor, kept: Tensor):
        """X and Z, how much each of their rows counts, and the rows to learn from."""
        parts, weights = kept.split(ROWS_AT_A_TIME), weights.float()[:, None]
        energy = torch.stack([(rounded[rows] * weights[rows]).square_().sum(0) for rows in parts]).sum(0)
        self.order = energy.argsort()
        self.places, energy, width = self.order.argsort(), energy[self.order], len(energy)
        hessian, self.drift = energy.new_zeros(width, width), energy.new_zeros(width, width)
        with backend_of(rounded.device).reading_factors_as(rounded.dtype):
            for rows in parts:
                x, z = (each.index_select(0, rows).index_select(1, self.order) for each in (exact, rounded))
                drift, z = (x - z) * weights[rows], z * weights[rows]
                hessian.addmm_(z.T, z)
                self.drift.addmm_(drift.T, z)
        # The fewer tokens there are for each column, the more of their correlations is chance.
        # So the damping is far above GPTQ's usual 1%. That is better on held-out rows, and on other text too.
        doubt = 0.01 + 1.5 * width / len(kept)
        hessian.diagonal().add_(doubt * (energy + 0.3 * energy[width // 2]) + 1e-20)
        self.factor = torch.linalg.cholesky_ex(hessian).L
        self.importance = self.factor.diagonal().square()[self.places]  # of an error that is left in each column

    def aim(self, weight: Tensor) -> Tensor:
        """[out, in], in float32."""
        solve = partial(torch.linalg.solve_triangular, left=False)
        shift = solve(self.factor.T, weight.index_select(1, self.order).float() @ self.drift, upper=True)
        return solve(self.factor, shift, upper=False).index_select(1, self.places).add_(weight)

    def codes(self, aim: Tensor, grid: Grid) -> Tensor:
        shifted = aim if grid.offsets is None else aim - grid.offsets
        # Transposed, so that a column is contiguous. Each is replaced by its error once it is rounded.
        columns, scales = (matrix.T.contiguous().index_select(0, self.order) for matrix in (shifted, grid.scales))
        cells, levels = torch.empty_like(columns, dtype=torch.int32), grid.levels
        for end, start in pairwise(_edges(len(columns))):
            block = slice(start, end)
            owed = self.factor[end:, block].T @ columns[end:]
            taken_on = torch.linalg.solve_triangular(self.factor[block, block].T, owed, upper=True)
            cells[block] = levels.cells(taken_on.add_(columns[block]), scales[block])
            columns[block].addcmul_(levels.nearest(cells[block]), scales[block], value=-1)
        return levels.codes(cells).index_select(0, self.places).T.contiguous()


def _edges(width: int) -> list[int]:
    """The first blocks are the smallest, since outlying channels come first and are closely correlated."""
    return sorted({width - round(width * (step / STEPS) ** 1.7) for step in range(STEPS + 1)}, reverse=True)
