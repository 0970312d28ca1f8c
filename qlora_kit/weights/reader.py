"""A model's safetensors files, read one tensor at a time. Nothing is memory-mapped, so nothing stays resident."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from qlora_kit.errors import UserError
from qlora_kit.hub import SHARD_INDEX, Repo
from qlora_kit.weights.formats import ACTIVATION_SCALES, Format
from qlora_kit.weights.quantized import QuantizedWeight


class WeightReader:
    def __init__(self, repo: Repo, stored_as: Format):
        self.format = stored_as
        index = repo.json(SHARD_INDEX).get("weight_map")
        self.paths: list[Path] = []
        self._files: dict[str, Any] = {}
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

        self.encoded: dict[str, list[str]] = defaultdict(list)  # layer -> the tensors that encode its weight
        plain = []
        for name in self._files:
            layer, _, rest = name.rpartition(".weight")
            if stored_as.companions and layer and f"weight{rest}".startswith(stored_as.companions):
                self.encoded[layer].append(f"weight{rest}")
            elif not (stored_as.companions and name.endswith(ACTIVATION_SCALES)):
                plain.append(name)
        for layer, names in self.encoded.items():
            names += ["weight"] if f"{layer}.weight" in self._files else []
        self.names = list(dict.fromkeys(plain + [f"{layer}.weight" for layer in self.encoded]))  # once decoded

    def stored(self, name: str) -> torch.Tensor:
        return self._files[name].get_tensor(name)

    def stored_shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(name).get_shape()

    def is_encoded(self, name: str) -> bool:
        return name.endswith(".weight") and name.removesuffix(".weight") in self.encoded

    def quantized(self, name: str, device: torch.device) -> QuantizedWeight:
        """An encoded weight, as it is stored."""
        layer = name.removesuffix(".weight")
        return self.format.weight(layer, {part: self.stored(f"{layer}.{part}") for part in self.encoded[layer]}, device)

    def dense(self, name: str) -> torch.Tensor:
        if self.is_encoded(name):
            return self.quantized(name, torch.device("cpu")).dense()
        tensor = self.stored(name)
        if name.endswith(".weight") and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise UserError(f"'{name}' is stored as {tensor.dtype}, with no scales that the config accounts for.")
        return tensor

    def sample(self) -> str:
        """A hash of each tensor's first row. It is quick, and doesn't depend on how the files are cut."""
        digest = xxhash.xxh3_128()
        for name in sorted(self._files):
            is_matrix = len(self.stored_shape(name)) > 1
            start = self._files[name].get_slice(name)[:1] if is_matrix else self.stored(name)
            digest.update(name.encode() + start.reshape(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Tells a changed folder from the one that a run saw."""
        digest = xxhash.xxh3_128()
        for path in self.paths:
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
        return digest.hexdigest()
