"""bitsandbytes' format as a target. Its scales and codes are chosen anew; the constants of double quantization stay."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch
from bitsandbytes.functional import get_4bit_type
from torch import Tensor, nn
from transformers import AutoTokenizer, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from qlora_kit.calibration.grids import Grid, Levels, best_scales, for_each_weight
from qlora_kit.calibration.target import Slot, Slots, Target
from qlora_kit.calibration.twins import calibrate
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, without_own_paths
from qlora_kit.packing import Example
from qlora_kit.weights.base import Base
from qlora_kit.weights.calibrated import NOTES, fingerprint_of
from qlora_kit.weights.quantized import FourBit
from qlora_kit.weights.shards import Shards
from qlora_kit.weights.stacks import FourBitStack
from qlora_kit.weights.supplier import Nearest


def write_calibrated(folder: Path, base: Base, tokenizer: Any, examples: list[Example], memory: int) -> str:
    """A whole checkpoint, which stock transformers loads unless it has experts. Returns its fingerprint."""
    if any(stack[0].numel() % base.quantization.block_size for stack in base.stacks.values()):
        raise UserError("Calibrated rounding needs experts that fill whole blocks. Lower quantization.block_size.")
    if any(layer.weight.numel() % base.quantization.block_size for layer in base.linears.values()):
        raise UserError("Calibrated rounding needs layers that fill whole blocks. Lower quantization.block_size.")
    folder.mkdir()
    shards = Shards(folder)

    def keep(name: str, weight: FourBit) -> None:
        key, constants = base.keys.get(name, name), weight.state.as_dict(packed=True)
        shards.add({key: weight.packed} | {f"{key}.{part}": tensor.clone() for part, tensor in constants.items()})

    target = FourBitTarget(base, keep)
    say(calibrate(base, tokenizer, examples, target, memory))
    rest = {key: name for key, (name, _) in base.destinations.items() if name not in target.names}
    parameters = base.skeleton.state_dict()
    usual = base.reader.dense(max(rest, key=lambda key: parameters[rest[key]].numel())).dtype
    for key in rest:
        tensor = base.reader.dense(key)  # transformers won't cast it, since the checkpoint is quantized
        shards.add({key: tensor.to(base.dtype) if tensor.dtype == usual else tensor})
    shards.finish(always_index=True)
    _write_config(folder, base)
    base.repo.load(AutoTokenizer).save_pretrained(folder)
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_text(json.dumps(without_own_paths(Repo(str(folder)).json(name)), indent=2))
    fingerprint = fingerprint_of(folder)
    (folder / NOTES).write_text(json.dumps({"fingerprint": fingerprint}))
    return fingerprint


def _write_config(folder: Path, base: Base) -> None:
    config, settings = deepcopy(base.skeleton.config), base.quantization
    layers = [name for name, module in base.skeleton.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    config.dtype = base.dtype
    config.quantization_config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.type,
        bnb_4bit_use_double_quant=settings.double_quant,
        bnb_4bit_compute_dtype=base.dtype,
        llm_int8_skip_modules=[name for name in layers if name not in base.linears],
    ).to_dict()
    config.save_pretrained(folder)


class FourBitTarget(Target):
    def __init__(self, base: Base, keep: Callable[[str, FourBit], None]):
        self.base, self.plainly, self.keep = base, Nearest(base), keep
        self.names = base.rounded_names
        self.levels = Levels(get_4bit_type(base.quantization.type, "cpu"), base.backend.device)

    @contextmanager
    def opened(self, name: str) -> Iterator[Slots]:
        is_stack = name in self.base.stacks
        weight = cast(FourBitStack, self.plainly.stack(name)).weight if is_stack else self.plainly.linear(name)
        is_turned = is_stack and self.base.experts[name.rpartition(".")[0]].is_transposed
        yield lambda number: _FourBitSlot(weight, number, self.levels, is_turned)
        self.keep(name, weight)


class _FourBitSlot(Slot):
    def __init__(self, weight: FourBit, number: int, levels: Levels, is_turned: bool):
        self.state, self.levels, self.is_turned = weight.state, levels, is_turned
        self.shape = torch.Size(weight.state.shape[-2:])
        count = self.shape.numel() // self.state.blocksize
        self.blocks = slice(number * count, (number + 1) * count)
        self.packed = weight.packed.view(-1, self.state.blocksize // 2)[self.blocks]
        if self.state.nested:
            places = torch.arange(self.blocks.start, self.blocks.stop, device=self.packed.device)
            self.spans, table = self.state.state2.absmax[places // self.state.state2.blocksize], self.state.state2.code
            self.table, self.midpoints = table, (table[1:] + table[:-1]) / 2

    def _as_stored(self, scales: Tensor) -> Tensor:
        if not self.state.nested:
            return scales
        return torch.bucketize((scales - self.state.offset) / self.spans, self.midpoints).byte()

    def _scales(self, stored: Tensor) -> Tensor:
        return self.table[stored.int()] * self.spans + self.state.offset if self.state.nested else stored

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.T if self.is_turned else matrix

    def plain(self) -> Tensor:
        codes = torch.stack([self.packed >> 4, self.packed & 15], -1).view(self.shape)
        scales = for_each_weight(self._scales(self.state.absmax[self.blocks]), self.shape)
        return self._turned(Grid(self.levels, scales).values(codes))

    def grid(self, weight: Tensor, importance: Tensor) -> Grid:
        weight, importance = self._turned(weight), self._turned(importance[None])
        storable = lambda scales: self._scales(self._as_stored(scales))  # noqa: E731
        self.chosen = best_scales(weight, importance, self.state.blocksize, self.levels, storable)
        return Grid(self.levels, self._turned(for_each_weight(self.chosen, self.shape)))

    def store(self, codes: Tensor) -> None:
        pairs = self._turned(codes).reshape(*self.packed.shape, 2)
        self.packed.copy_(pairs[..., 0] << 4 | pairs[..., 1])
        self.state.absmax[self.blocks] = self._as_stored(self.chosen)
