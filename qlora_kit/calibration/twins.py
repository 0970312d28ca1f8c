"""Calibration is one forward pass, over a pack that holds the sample twice.

The first half of the rows runs through the exact weights, and the second through the rounded ones. So when the pass
reaches a linear layer, the layer has both kinds of input at hand. It reads its weight from the disk, rounds it, gives
both results, and forgets it. That needs no knowledge of the family, and only one matrix in memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from qlora_kit.calibration.compensation import Compensation
from qlora_kit.calibration.sample import Sample, rows_that_fit
from qlora_kit.calibration.target import HEAD_ROWS, CantCalibrate, Slot, Target
from qlora_kit.console import progress
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.engine.probe import choose_path
from qlora_kit.engine.standins import stand_in, swapped
from qlora_kit.kernels.routes import Routes
from qlora_kit.packing import Example
from qlora_kit.weights.base import Base
from qlora_kit.weights.experts import stack_of
from qlora_kit.weights.loading import load_model
from qlora_kit.weights.on_disk import OnDisk
from qlora_kit.weights.quantized import dense_weight
from qlora_kit.weights.stack_files import stack_files
from qlora_kit.weights.structure import stack_names

FEWEST_ROWS = 8  # to learn from, and as many to check on


def calibrate(base: Base, tokenizer: Any, examples: list[Example], target: Target, memory: int) -> str:
    """Fills the target. It takes as many of the examples, in order, as are of use and fit in so many bytes.

    Returns a line for the user.
    """
    files = stack_files(base)
    unread = [name for name in base.linears if f"{name}.weight" not in base.keys]
    if unread := unread + [name for name in base.stacks if name not in files]:
        raise CantCalibrate(f"Calibrated rounding needs a tensor for each layer, and {unread[0]} has none of its own.")
    model = load_model(base, supplier=OnDisk(base))
    twins = Twins(model, base, target)
    with swapped(stand_in(model, name, partial(twins.linear, name, layer)) for name, layer in twins.layers.items()):
        choice = choose_path(model, base, tokenizer, Budget(base.backend))
        path = choice.fast
        if path is choice.stock:
            raise CantCalibrate(
                f"Calibrated rounding needs a model that runs in packs, and this one's path is {choice}."
            )
        sample = Sample(examples, rows_that_fit(base, memory), path)
        with twins.rounding(sample, Routes(path.work(sample.pack, Recomputation()).pack, base.backend)):
            states = path.states(sample.pack, Recomputation())
            twins.round_head(states)
    return str(twins)


class Twins:
    def __init__(self, model: nn.Module, base: Base, target: Target):
        self.model, self.base, self.target = model, base, target
        self.layers = {name: model.get_submodule(name) for name in base.linears}
        self.waiting: set[str] = set()  # none until the probe is done
        self.matrices, self.calibrated, self.tokens = 0, 0, 0
        self._latest: tuple[Tensor, Compensation] | None = None  # several layers may read one input

    @contextmanager
    def rounding(self, sample: Sample, routes: Routes) -> Iterator[None]:
        self.tokens, self.routes, self.waiting = len(sample.weights), routes, set(self.target.names)
        self.weights, self.is_checked = self.base.backend.upload(sample.weights), sample.is_checked
        experts = {name: self.model.get_submodule(name) for name in self.base.experts}
        rounded = [name for name in experts if f"{name}.down_proj" in self.waiting]
        with (
            progress("Calibrating", "layers", total=len(self.waiting)) as self.bar,
            swapped(stand_in(self.model, name, partial(self.experts, name, experts[name])) for name in rounded),
            torch.no_grad(),
        ):
            yield
            for name in sorted(self.waiting):  # the pass never reached them
                with self._opened(name):
                    self.matrices += 1
        self._latest = None

    def _opened(self, name: str) -> Any:
        self.waiting.remove(name)
        self.bar.update()
        return self.target.opened(name)

    def linear(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        if f"{name}.weight" not in self.waiting:
            return layer(x)
        is_on_routes, both = self.routes.holds(x), 2 * self.tokens
        rows = self.routes.collect(x) if is_on_routes else x.reshape(-1, x.shape[-1])
        if len(rows) != len(self.routes.places):  # it reads something other than a row for each token
            return layer(x)
        weight, bias = dense_weight(layer, x.dtype), layer.bias
        with self._opened(f"{name}.weight") as slots:
            rounded = self._round(weight, slots(0), rows[:both].unflatten(0, (2, -1)), self.weights, self.is_checked)
        y = torch.cat([linear(rows[: self.tokens], weight, bias), linear(rows[self.tokens :], rounded, bias)])
        return self.routes.spread(y) if is_on_routes else y.view(*x.shape[:-1], -1)

    def round_head(self, states: Tensor) -> None:
        head = self.model.get_output_embeddings()
        name = f"{self.base.name_of(self.base.skeleton.get_output_embeddings())}.weight"
        if name in self.waiting:
            inputs = states.unflatten(0, (2, -1))
            if self.base.is_tied:  # it is the embeddings too, so it must stay near its own values
                inputs = inputs[1:].expand_as(inputs)
            with self._opened(name) as slots:
                for number, rows in enumerate(head.weight.split(HEAD_ROWS)):
                    self._round(rows, slots(number), inputs, self.weights, self.is_checked)

    def experts(
        self, name: str, module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """Both halves follow the exact model's routing, so that an expert has both inputs for each of its tokens."""
        given = hidden_states, top_k_index, top_k_weights
        is_on_routes = len(hidden_states) != len(self.routes.places)
        x, chosen, shares = (
            self.routes.collect(g.unflatten(0, self.routes.shape)) if is_on_routes else g for g in given
        )
        y, chosen = torch.zeros_like(x), chosen[: self.tokens].cpu().numpy()
        pairs, results = (each[: 2 * self.tokens].unflatten(0, (2, -1)) for each in (x, y))
        up, down = stack_names(module)
        with self._opened(f"{name}.{up}") as ups, self._opened(f"{name}.{down}") as downs:
            for number in range(len(getattr(module, up))):
                found = np.nonzero(chosen == number)
                tokens, places = map(self.base.backend.upload, found)
                share, is_checked = shares[tokens, places], self.is_checked[found[0]]
                product = partial(self._expert, module, number, self.weights[tokens] * share, is_checked)
                inner = product(up, ups(number), pairs[:, tokens])
                result = product(down, downs(number), (module._apply_gate if module.has_gate else module.act_fn)(inner))
                if getattr(module, "has_post_expert_norm", False):
                    numbers = torch.full_like(tokens, number)
                    result = torch.stack([module._apply_post_expert_norm(half, numbers) for half in result])
                results.index_add_(1, tokens, (result * share[:, None]).to(y.dtype))
        return self.routes.spread(y).flatten(0, 1) if is_on_routes else y

    def _expert(
        self,
        module: nn.Module,
        number: int,
        weights: Tensor,
        is_checked: np.ndarray,
        part: str,
        slot: Slot,
        inputs: Tensor,
    ) -> Tensor:
        weight = stack_of(module, part).dense([number])[0].to(inputs.dtype)
        weight = weight.T if module.is_transposed else weight
        rounded = self._round(weight, slot, inputs, weights, is_checked)
        bias = getattr(module, f"{part}_bias")[number] if module.has_bias else None
        return torch.stack([linear(inputs[0], weight, bias), linear(inputs[1], rounded, bias)])

    def _round(self, weight: Tensor, slot: Slot, inputs: Tensor, weights: Tensor, is_checked: np.ndarray) -> Tensor:
        """`inputs` are [2, tokens, in]. The plain rounding stays, unless ours is better on tokens it hasn't seen."""
        self.matrices += 1
        plain = slot.plain().to(weight.dtype)
        checked, kept = (self.base.backend.upload(np.flatnonzero(flags)) for flags in (is_checked, ~is_checked))
        if min(len(checked), len(kept)) < FEWEST_ROWS:
            return plain
        if not (self._latest and self._latest[0].is_set_to(inputs)):
            self._latest = None  # before the next takes as much memory
            self._latest = inputs, Compensation(inputs[0], inputs[1], weights, kept)
        compensation = self._latest[1]
        aim = compensation.aim(weight.float())
        grid = slot.grid(aim, compensation.importance)
        codes = compensation.codes(aim, grid)
        ours = grid.values(codes).to(weight.dtype)
        if not _error(weight, ours, inputs[:, checked]) < _error(weight, plain, inputs[:, checked]):
            return plain
        slot.store(codes)
        self.calibrated += 1
        return ours

    def __str__(self) -> str:
        left = self.matrices - self.calibrated
        plain = f" {left:,} gained nothing from that, and are rounded plainly." if left else ""
        return f"Calibrated {self.matrices:,} matrices on {self.tokens:,} tokens.{plain}"


def _error(weight: Tensor, rounded: Tensor, inputs: Tensor) -> Tensor:
    """Of X W' - Z Q', from small terms, so that 16 bits are enough."""
    exact, drifted = inputs
    return (linear(exact - drifted, weight) + linear(drifted, weight - rounded)).float().norm()
