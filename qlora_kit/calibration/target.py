"""What calibration needs of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from qlora_kit.calibration.grids import Grid
from qlora_kit.errors import UserError


class CantCalibrate(UserError):
    """Raised before anything is written."""


class Slot(ABC):
    """One matrix's place in the result. It holds the plain rounding, unless `store` replaces that.

    Matrices are [out, in], as the model multiplies by them, and on its device.
    """

    @abstractmethod
    def plain(self) -> Tensor: ...

    @abstractmethod
    def grid(self, weight: Tensor, importance: Tensor) -> Grid:
        """One that suits these weights, given what an error counts for in each column."""

    @abstractmethod
    def store(self, codes: Tensor) -> None:
        """On the latest grid."""


HEAD_ROWS = 8192  # of the head, that are rounded at a time
Slots = Callable[[int], Slot]  # by the number of the expert, or of the head's part. A linear layer has only 0.


class Target(ABC):
    names: list[str]  # of what it rounds: linear layers' weights, stacks of experts, and perhaps the head

    @abstractmethod
    def opened(self, name: str) -> AbstractContextManager[Slots]:
        """Each is opened once, and written when it is closed."""
