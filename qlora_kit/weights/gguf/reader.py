"""A GGUF file as a checkpoint. Its weights stay in their blocks, under the names of the model's parameters."""

from collections import Counter
from functools import partial
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers.integrations.gguf.dequant import GGML_BLOCK, dequantize

from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.weights.formats import Format
from qlora_kit.weights.gguf.layout import Layout
from qlora_kit.weights.gguf.stored import Kind, Stored
from qlora_kit.weights.quantized import Encoded, QuantizedWeight, Tensors
from qlora_kit.weights.reader import WeightReader

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
TABLE = "tensors.json"


class Gguf(Format):
    def __init__(self, repo: Repo):
        self.table = {name: Stored(*stored) for name, stored in repo.json(TABLE).items()}
        blocks = [stored for name, stored in self.table.items() if stored.kind not in FLOATS and "blk." in name]
        self._bits = sum(8 * s.size for s in blocks) / sum(8 * s.size / s.bits for s in blocks) if blocks else None
        if blocks:
            commonest = Counter(stored.kind for stored in blocks).most_common(1)[0][0]
            self.name, self.companions = f"GGUF {Kind(commonest).name}", ("blocks",)

    def bits(self, layer: str) -> float | None:
        return self._bits


def decode(kind: int, blocks: Tensor) -> Tensor:
    """transformers decodes most types on the device. The `gguf` package has them all, on the host."""
    if kind in FLOATS:
        return blocks.view(FLOATS[Kind(kind)])
    if kind in GGML_BLOCK:
        return dequantize(blocks, kind).view(*blocks.shape[:-1], -1)
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), Kind(kind))).to(blocks.device)


class GgufReader(WeightReader):
    def __init__(self, repo: Repo, stored_as: Format, skeleton: nn.Module):
        assert isinstance(stored_as, Gguf)
        self.format, self.paths = stored_as, [Path(repo.name)]
        self.table, self.layout = stored_as.table, Layout(skeleton)
        self.shapes = {name: list(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        places = {name: self.layout.names(name) for name in self.shapes}
        self.places = {name: own for name, own in places.items() if set(own) <= self.table.keys()}
        self.names = list(self.places)
        self.encoded = {n: {"blocks": n} for n, own in self.places.items() if self.table[own[0]].kind not in FLOATS}

    def stored_shape(self, name: str) -> list[int]:
        return self.shapes[name]

    def stored(self, name: str, expert: int | None = None) -> Tensor:
        """Decoded, and as the model has it."""
        if len(self.shapes[name]) < 2 or "experts." not in name:
            whole = self.layout.to_model(self.places[name][0], self._decoded(self.places[name][0], None))
            return whole if expert is None else whole[expert]
        return torch.cat([self._decoded(own, expert) for own in self.places[name]], -2)

    def _decoded(self, name: str, expert: int | None) -> Tensor:
        return decode(self.table[name].kind, torch.from_numpy(self.table[name].read(self.paths[0], expert)))

    def quantized(self, name: str, device: torch.device, expert: int | None = None) -> QuantizedWeight:
        own = self.places[name]
        kinds = {self.table[each].kind for each in own}
        if len(kinds) > 1:
            raise UserError(f"{' and '.join(own)} have different types. Set quantization.type to nf4 or dequantize.")
        tensors = {"blocks": torch.cat([torch.from_numpy(self.table[n].read(self.paths[0], expert)) for n in own], -2)}
        if order := self.layout.order(own[0], self.shapes[name]):
            if order.axis == 0:
                tensors["blocks"] = tensors["blocks"][order.places.argsort()]
            else:
                tensors["columns"] = order.places.argsort()
        return Encoded({part: tensor.to(device) for part, tensor in tensors.items()}, partial(_dense, kinds.pop()))

    def dense(self, name: str, expert: int | None = None) -> Tensor:
        return self.stored(name, expert)

    def sample(self) -> str:
        """It is never a copy of a hub model, so nothing compares this."""
        return ""


def _dense(kind: int, stored: Tensors) -> Tensor:
    weight = decode(kind, stored["blocks"])
    return weight.index_select(1, stored["columns"]) if "columns" in stored else weight
