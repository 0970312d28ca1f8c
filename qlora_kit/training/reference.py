"""The model as it was before training, which DPO and KTO measure against. It differs only in its adapter."""

__lazy_modules__ = ["qlora_kit.engine.engine", "qlora_kit.training.optimizer"]

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from torch import Tensor

from qlora_kit.engine.engine import Engine
from qlora_kit.packing import Example, Group, examples_in
from qlora_kit.training.optimizer import Optimizer


class Reference:
    """An example is scored when it is first met, in the packs that are about to train on it, so both round alike."""

    def __init__(self, engine: Engine, optimizer: Optimizer):
        """Make it before the optimizer has stepped, or been restored."""
        self.engine, self.weights, self.spare = engine, optimizer.weights.data, optimizer.gradient
        self.start = self.weights.clone()
        self.known: dict[int, float] = {}

    def logprobs(self, groups: Sequence[Group]) -> np.ndarray:
        """Of each example. It overwrites the gradient, so it goes between steps."""
        unknown = [[example for example in group.examples if _key(example) not in self.known] for group in groups]
        if new := [Group(examples) for examples in unknown if examples]:
            with self.as_at_the_start():
                self.known.update(zip(map(_key, examples_in(new)), self.engine.logprobs(new).tolist(), strict=True))
        return np.array([self.known[_key(example)] for example in examples_in(groups)])

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        self.spare.copy_(self.weights)
        try:
            self.weights.copy_(self.start)
            yield
        finally:
            self.weights.copy_(self.spare)

    def state(self) -> dict[str, Tensor]:
        """For a checkpoint. Scored again, in other packs, they would round differently."""
        return {
            "reference keys": torch.tensor(list(self.known), dtype=torch.int64),
            "reference logprobs": torch.tensor(list(self.known.values()), dtype=torch.float64),
        }

    def restore(self, saved: dict[str, Tensor]) -> None:
        self.known = dict(zip(saved["reference keys"].tolist(), saved["reference logprobs"].tolist(), strict=True))


def _key(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(example.ids.tobytes() + example.learned.tobytes()) >> 1  # it fits an int64
