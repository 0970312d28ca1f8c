"""Weights that take no memory, since they are read again for each use."""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qlora_kit.kernels.experts import Decode
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import Encoded, QuantizedWeight
from qlora_kit.weights.stack_files import StackFile, read_expert, stack_files
from qlora_kit.weights.stacks import Stack
from qlora_kit.weights.supplier import Supplier, read_linear


class OnDisk(Supplier):
    """The checkpoint's own."""

    def __init__(self, base: Base):
        self.base, self.files = base, stack_files(base)

    def has(self, name: str) -> bool:
        return name in self.base.keys or name in self.files

    def linear(self, name: str) -> QuantizedWeight:
        return Encoded({}, lambda _: read_linear(self.base, name).to(self.base.backend.device))

    def stack(self, name: str) -> Stack:
        return _StackOnDisk(self.base, self.files[name])


class _StackOnDisk(Stack):
    def __init__(self, base: Base, file: StackFile):
        self.base, self.file, self.count, self.device = base, file, file.shape[0], base.backend.device

    @property
    def nbytes(self) -> int:
        return 0

    def opened(self) -> AbstractContextManager[Decode]:
        def decode(numbers: list[int], _: Tensor) -> Tensor:
            return torch.stack([read_expert(self.base, self.file, number) for number in numbers]).to(self.device)

        return nullcontext(decode)


class Fetched(Supplier):
    """Another supplier's, which is asked for each use."""

    def __init__(self, base: Base, supplier: Supplier):
        self.base, self.supplier, self.checkpoint = base, supplier, OnDisk(base)

    def has(self, name: str) -> bool:
        return self.checkpoint.has(name)

    def linear(self, name: str) -> QuantizedWeight:
        return Encoded({}, lambda _: self.supplier.linear(name).dense())

    def stack(self, name: str) -> Stack:
        return _FetchedStack(partial(self.supplier.stack, name), len(self.base.stacks[name]), self.base.backend.device)


class _FetchedStack(Stack):
    def __init__(self, fetch: Callable[[], Stack], count: int, device: torch.device):
        self.fetch, self.count, self.device = fetch, count, device

    @property
    def nbytes(self) -> int:
        return 0

    def opened(self) -> AbstractContextManager[Decode]:
        return self.fetch().opened()


class Remembered(Supplier):
    """Another supplier's, which is asked only once. They wait in a private folder."""

    def __init__(self, supplier: Supplier, folder: Path):
        self.supplier, self.folder = supplier, folder

    def linear(self, name: str) -> QuantizedWeight:
        return self._once(name, self.supplier.linear)

    def stack(self, name: str) -> Stack:
        return self._once(name, self.supplier.stack)

    def _once[T](self, name: str, make: Callable[[str], T]) -> T:
        if (self.folder / name).exists():
            return pickle.loads((self.folder / name).read_bytes())
        weight = make(name)
        (self.folder / name).write_bytes(pickle.dumps(weight))
        return weight
