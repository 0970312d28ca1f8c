"""A model's safetensors files, read one tensor at a time. Nothing stays mapped, so nothing stays resident."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype

from qlora_kit.checksums import checksum
from qlora_kit.errors import UserError
from qlora_kit.hub import SHARD_INDEX, Repo
from qlora_kit.weights.formats import ACTIVATION_SCALES, Format
from qlora_kit.weights.quantized import QuantizedWeight


class _Place(NamedTuple):
    path: Path
    dtype: str
    start: int
    end: int


def _places_in(path: Path) -> dict[str, _Place]:
    """The file starts with the length of a JSON table, whose offsets count from its end."""
    with path.open("rb") as file:
        table, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    table.pop("__metadata__", None)
    return {name: _Place(path, t["dtype"], *(data + at for at in t["data_offsets"])) for name, t in table.items()}


class WeightReader:
    def __init__(self, repo: Repo, stored_as: Format):
        self.format = stored_as
        index = repo.json(SHARD_INDEX).get("weight_map")
        self.paths: list[Path] = []
        self._files: dict[str, Any] = {}
        self._places: dict[str, _Place] = {}
        shards = sorted(set(index.values())) if index else ["model.safetensors"]
        repo.download(shards)
        for name in shards:
            path = repo.file(name)
            if path is None:
                raise UserError(f"'{repo.name}' has no {name}. Only weights in safetensors files are read.")
            try:
                file = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise UserError(f"{path} is damaged or incomplete: {error}") from None
            self.paths.append(path)
            self._files.update(dict.fromkeys(file.keys(), file))
            self._places.update(_places_in(path))

        self.encoded: dict[str, dict[str, str]] = defaultdict(dict)  # a weight -> the tensors that encode it, by part
        plain = []
        for name in self._files:
            if found := self._weight_encoded_by(name):
                self.encoded[found[0]][found[1]] = name
            elif not (stored_as.companions and name.endswith(ACTIVATION_SCALES)):
                plain.append(name)
        for name, parts in self.encoded.items():
            parts |= {"weight": name} if name in self._files else {}
        self.names = list(dict.fromkeys([*plain, *self.encoded]))  # once decoded

    def _weight_encoded_by(self, name: str) -> tuple[str, str] | None:
        """With the part that the tensor plays."""
        layer, _, rest = name.rpartition(".weight")
        if layer and f"weight{rest}".startswith(self.format.companions):
            return f"{layer}.weight", f"weight{rest}"
        layer, _, part = name.rpartition(".")
        if part in self.format.companions:
            return f"{layer}.weight", part
        for ending, part in self.format.of_stacks.items():
            if name.endswith(ending):
                return name.removesuffix(ending), part
        return None

    def stored(self, name: str, expert: int | None = None) -> torch.Tensor:
        """Here and below, `expert` picks one from a stack."""
        if expert is None or not self.stored_shape(name):
            return self._files[name].get_tensor(name)
        # safetensors reads a whole tensor for each slice of it, or maps the file, which fails if it exceeds the memory.
        place, (count, *shape) = self._places[name], self.stored_shape(name)
        size = (place.end - place.start) // count
        data = np.fromfile(place.path, np.uint8, size, offset=place.start + expert * size)
        return torch.from_numpy(data).view(str_to_torch_dtype[place.dtype]).view(shape)

    def stored_shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(name).get_shape()

    def is_encoded(self, name: str) -> bool:
        return name in self.encoded

    def quantized(self, name: str, device: torch.device, expert: int | None = None) -> QuantizedWeight:
        """An encoded weight, as it is stored."""
        tensors = {part: self.stored(key, expert) for part, key in self.encoded[name].items()}
        return self.format.weight(name.removesuffix(".weight"), tensors, device)

    def dense(self, name: str, expert: int | None = None) -> torch.Tensor:
        if self.is_encoded(name):
            weight = self.quantized(name, torch.device("cpu"), expert).dense()
            return weight.T if self.format.turns_experts else weight
        tensor = self.stored(name, expert)
        is_weight = name.endswith(".weight") or expert is not None
        if is_weight and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise UserError(f"'{name}' is stored as {tensor.dtype}, with no scales that the config accounts for.")
        return tensor

    def sample(self) -> str:
        """A hash of each tensor's first row. It is quick, and doesn't depend on how the files are cut."""
        digest = xxhash.xxh3_128()
        for name in sorted(self._files):
            start = self.stored(name, 0 if len(self.stored_shape(name)) > 1 else None)
            digest.update(name.encode() + start.reshape(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Tells a changed folder from the one that a run saw."""
        return checksum(*self.paths)
