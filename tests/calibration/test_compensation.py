import numpy as np
import pytest
import torch

from qlora_kit.calibration import compensation
from qlora_kit.calibration.compensation import Compensation
from qlora_kit.calibration.grids import Grid, Levels, best_scales, for_each_weight

LEVELS = Levels(torch.arange(-8, 8), torch.device("cpu"))


def problem(width, tokens=2000, drift=0.0):
    """Correlated inputs with a few outlying channels."""
    torch.manual_seed(0)
    mixing = torch.randn(width, width) * torch.logspace(0, -1.5, width)[:, None] * torch.rand(width).pow(-0.5)
    exact, weight = torch.randn(tokens, width) @ mixing, torch.randn(48, width)
    rounded = exact + drift * exact @ torch.randn(width, width) / width**0.5
    own = Compensation(exact, rounded, torch.ones(tokens), torch.arange(tokens))
    return exact, rounded, weight, own, Grid(LEVELS, (weight.abs().amax(1, True) / 7).expand(weight.shape))


def textbook_gptq(weight, hessian, scales):
    """Column by column, with the inverse updated each time."""
    weight, inverse = weight.double().clone(), torch.linalg.inv(hessian.double())
    for column in reversed(range(weight.shape[1])):
        error = weight[:, column] - (weight[:, column] / scales).round().clamp(-8, 7) * scales
        weight -= torch.outer(error, inverse[column] / inverse[column, column])
        inverse -= torch.outer(inverse[:, column], inverse[column] / inverse[column, column])
    return weight.float()


def test_with_a_block_for_each_column_it_is_gptq(monkeypatch):
    monkeypatch.setattr(compensation, "STEPS", 1000)
    _, _, weight, own, grid = problem(40)
    expected = textbook_gptq(weight[:, own.order], own.factor @ own.factor.T, grid.scales[:, 0])[:, own.places]
    is_same = torch.isclose(grid.values(own.codes(own.aim(weight), grid)), expected, atol=1e-4)
    assert is_same.all(1).float().mean() > 0.9  # a near tie changes the rest of its row


def test_blocks_lose_little_and_their_number_is_bounded(monkeypatch):
    exact, _, weight, own, grid = problem(512)
    plain = (weight / grid.scales).round() * grid.scales
    in_blocks = grid.values(own.codes(weight, grid))
    assert len(compensation._edges(16384)) <= 130
    monkeypatch.setattr(compensation, "STEPS", 10_000)
    errors = [
        (exact @ (q - weight).T).square().mean() for q in (plain, in_blocks, grid.values(own.codes(weight, grid)))
    ]
    assert errors[1] < 0.3 * errors[0] and errors[1] < 1.08 * errors[2]


def test_the_aim_makes_up_for_earlier_errors():
    exact, rounded, weight, own, _ = problem(64, drift=0.1)
    before, after = ((exact @ weight.T - rounded @ q.T).norm() for q in (weight, own.aim(weight)))
    assert after < 0.5 * before


@pytest.mark.parametrize("seed", range(5))
def test_levels_and_scales(seed):
    torch.manual_seed(seed)
    values, x = torch.randn(16), 2 * torch.randn(8, 64)
    values -= values.mean()
    levels = Levels(values, x.device)
    cells = levels.cells(x, torch.ones(()))
    nearest = (x[..., None] - values).abs().amin(-1)
    np.testing.assert_allclose((values[levels.codes(cells).int()] - x).abs(), nearest, atol=2e-3)

    importance, factors = torch.rand(64) ** 4, (0.7, 0.85, 1.0)

    def losses(scales):
        scales = for_each_weight(scales, x.shape)
        return (((x / scales).round().clamp(-8, 7) * scales - x).square() * importance).view(-1, 32).sum(1)

    each = torch.stack([losses(best_scales(x, importance, 32, LEVELS, lambda s: s, [f], True)) for f in factors])
    chosen = losses(best_scales(x, importance, 32, LEVELS, lambda s: s, factors, True))
    np.testing.assert_allclose(chosen, each.amin(0), rtol=0.02)
