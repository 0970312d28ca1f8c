"""Weights that take no memory, since they are read again for each use."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from qlora_kit.kernels.experts import Decode
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import Encoded, QuantizedWeight
from qlora_kit.weights.stack_files import StackFile, read_expert, stack_files
from qlora_kit.weights.stacks import Stack
from qlora_kit.weights.supplier import Supplier, read_linear


class OnDisk(Supplier):
    def __init__(self, base: Base):
        self.base, self.files = base, stack_files(base)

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
