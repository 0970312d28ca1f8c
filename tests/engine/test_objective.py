"""A loss whose weights are not known before the forward pass, on groups that must stay together."""

import numpy as np
import pytest
import torch

from qlora_kit.engine.objective import Objective
from qlora_kit.packing import Group

import tiny
from driving import prepared


class FirstBeatsSecond(Objective):
    figures = ("loss", "wins")

    def count(self, groups):
        return len(groups)

    def terms(self, groups):
        return np.ones((2 * len(groups), 1))

    def add_up(self, logprobs, terms):
        margins, is_real = 0.05 * (logprobs[::2] - logprobs[1::2]), terms[::2, 0]
        return torch.stack([-torch.nn.functional.logsigmoid(margins) @ is_real, ((margins > 0) * is_real).sum()])


@pytest.mark.parametrize("name", ["llama", "hybrid", "longrope"])
@pytest.mark.parametrize("rows", [60, 999])
def test_its_loss_and_gradient_however_the_step_is_split(family, name, rows):
    examples, stock = tiny.forest(2, count=10), tiny.stock_tuned(*family(name))
    groups = [Group(examples[start : start + 2]) for start in range(0, 12, 2)]
    sums = []
    for example in examples:
        ids = torch.tensor(example.ids).long()
        logprobs = stock(ids[None]).logits[0].log_softmax(-1)
        sums.append(logprobs[example.targets - 1, ids[example.targets]].sum())
    expected = FirstBeatsSecond().add_up(torch.stack(sums), torch.ones(12, 1)) / 6
    expected[0].backward()

    engine = prepared(family(name)[1])
    engine.planner.capacities = np.full(4, rows)
    assert (len(list(engine.planner.packs(groups))) > 1) == (rows < 999 or name == "longrope")
    got = engine.backward(groups, FirstBeatsSecond(), torch.zeros(1))
    assert got.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    assert tiny.worst_error(tiny.gradients(engine.model), tiny.gradients(stock)) < 1e-4
    assert (engine.add_up(groups, FirstBeatsSecond()) / 6).tolist() == pytest.approx(expected.tolist(), rel=1e-5)
