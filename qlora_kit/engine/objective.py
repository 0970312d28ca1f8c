"""What a step minimizes, as the engine sees it. training/objectives.py has the real ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from qlora_kit.packing import Group


class Objective(ABC):
    """A step's loss is the sum of its groups' losses, divided by its count.

    So the parts of a step simply add up, however it is divided over packs and processes.
    """

    figures: tuple[str, ...] = ("loss",)  # the names of what `add_up` returns

    @abstractmethod
    def count(self, groups: Sequence[Group]) -> float: ...

    @abstractmethod
    def terms(self, groups: Sequence[Group]) -> np.ndarray:
        """[examples, any], for a whole step: what the loss needs to know of each, besides its log-probability."""

    @abstractmethod
    def add_up(self, logprobs: Tensor, terms: Tensor) -> Tensor:
        """The figures, summed over the groups of a pack. Only the first is differentiated.

        `logprobs` has each example's sum over its learned tokens, group by group. An example whose terms are all zero
        is padding, and must add nothing. This may be recorded in a CUDA graph, so it reads no value back.
        """
