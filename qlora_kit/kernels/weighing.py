"""How a layer's attention turns its scores into weights. Every kernel of attention takes these settings."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Chunks(int):
    """A window that doesn't slide: a token sees those in its own stretch of so many."""


class Weighing(NamedTuple):
    """softmax(cap(scale q k')), over the keys in the window."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # a score for each query head, that takes its share of the weight and adds no value

    @property
    def has_chunks(self) -> bool:
        return isinstance(self.window, Chunks)

    @property
    def reach(self) -> "Reach":
        return Reach(self.window, self.has_chunks)


class Reach(NamedTuple):
    """All that a mask depends on, so layers with the same can share one."""

    window: int | None
    has_chunks: bool

    def covers(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray | bool:
        """By their positions."""
        if not self.window:
            return True
        if self.has_chunks:
            return queries // self.window == keys // self.window
        return queries - keys < self.window
