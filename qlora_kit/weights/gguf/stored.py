"""A GGUF file's tensors, as bytes."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType
Part = int | slice | None  # of the first axis: one expert, some rows, or all


class Stored(NamedTuple):
    kind: int
    shape: list[int]
    start: int
    size: int

    def _span(self, part: Part) -> tuple[int, int]:
        each = self.size // self.shape[0]
        own = range(self.shape[0])[slice(part, part + 1) if isinstance(part, int) else part or slice(None)]
        return self.start + own.start * each, len(own) * each

    def read(self, path: Path, part: Part = None) -> np.ndarray:
        """With a row of bytes for each row of weights."""
        start, size = self._span(part)
        data = np.fromfile(path, np.uint8, size, offset=start)
        if len(self.shape) > 1:
            data = data.reshape(-1, *self.shape[1:-1], self.size // math.prod(self.shape[:-1]))
        return data[0, ...] if isinstance(part, int) else data

    def write(self, path: Path, data: np.ndarray, part: Part = None) -> None:
        start, size = self._span(part)
        assert data.nbytes == size
        with path.open("r+b") as file:
            file.seek(start)
            file.write(data.tobytes())

    @property
    def bits(self) -> float:
        return 8 * self.size / math.prod(self.shape)


def table_of(path: Path) -> dict[str, Stored]:
    return {
        tensor.name: Stored(int(tensor.tensor_type), tensor.shape[::-1].tolist(), tensor.data_offset, tensor.n_bytes)
        for tensor in gguf.GGUFReader(path).tensors
    }
