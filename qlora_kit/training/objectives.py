"""What training minimizes."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from qlora_kit.engine.objective import Objective
from qlora_kit.packing import Group, examples_in


class Supervised(Objective):
    """The negative log-probability, as a mean over all the learned tokens of a step."""

    def count(self, groups: Sequence[Group]) -> float:
        return sum(len(example.targets) for example in examples_in(groups))

    def terms(self, group: Group) -> np.ndarray:
        return np.ones((len(group.examples), 1))

    def add_up(self, logprobs: Tensor, terms: Tensor) -> Tensor:
        return -(logprobs * terms[:, 0]).sum(0, keepdim=True)
