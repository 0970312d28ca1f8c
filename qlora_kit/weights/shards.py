"""Writing a checkpoint's tensors as they come, so that only one shard's worth is ever in memory."""

import json
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from qlora_kit import atomic
from qlora_kit.hub import SHARD_INDEX

SHARD_BYTES = 2**27


class Shards:
    def __init__(self, folder: Path):
        self.folder, self.total = folder, 0
        self._written: list[list[str]] = []  # each shard's keys
        self._waiting: dict[str, Tensor] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        """They stay in one shard, as some readers need of a weight and its scales."""
        sizes = [sum(tensor.nbytes for tensor in each.values()) for each in (self._waiting, tensors)]
        if sizes[0] and sum(sizes) > SHARD_BYTES:
            self._write()
        self._waiting |= {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        self.total += sizes[1]

    def _write(self) -> None:
        path = self.folder / f"shard-{len(self._written)}"
        save_file(self._waiting, path, {"format": "pt"})
        atomic.start_flushing(path)
        self._written.append(list(self._waiting))
        self._waiting = {}

    def finish(self, always_index: bool = False) -> None:
        self._write()
        count = len(self._written)
        places: dict[str, str] = {}
        for index, keys in enumerate(self._written):
            name = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self.folder / f"shard-{index}").rename(self.folder / name)
            places |= dict.fromkeys(keys, name)
        if count > 1 or always_index:
            table = {"metadata": {"total_size": self.total}, "weight_map": places}
            (self.folder / SHARD_INDEX).write_text(json.dumps(table, indent=2))
