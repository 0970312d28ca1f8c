"""A GGUF file that has been rounded plainly, as a target of calibration. Its blocks are rewritten in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from qlora_kit.calibration.grids import Grid, Levels, best_ranges, best_scales, for_each_weight
from qlora_kit.calibration.target import HEAD_ROWS, Slot, Slots, Target
from qlora_kit.exporting.gguf_blocks import (
    BLOCKS,
    WITH_RANGES,
    scales_and_offsets,
    with_codes,
    with_ranges,
    with_scales,
)
from qlora_kit.weights.base import Base
from qlora_kit.weights.gguf.layout import Layout
from qlora_kit.weights.gguf.reader import decode
from qlora_kit.weights.gguf.stored import Kind, Part, table_of


class GgufTarget(Target):
    def __init__(self, path: Path, base: Base):
        self.path, self.device = path, base.backend.device
        self.layout, self.table = Layout(base.skeleton), table_of(path)
        self.levels = {kind: Levels(torch.tensor(blocks.levels), self.device) for kind, blocks in BLOCKS.items()}
        self.head = head = f"{base.name_of(base.skeleton.get_output_embeddings())}.weight"
        self.places = {name: self.layout.names(name) for name in (*base.rounded_names, head)}
        if base.is_tied:
            self.places[head] = ["token_embd.weight"]
        kinds = {name: {self.table[own].kind for own in places} for name, places in self.places.items()}
        self.names = [name for name, own in kinds.items() if len(own) == 1 and own <= BLOCKS.keys()]

    @contextmanager
    def opened(self, name: str) -> Iterator[Slots]:
        is_stack = len(self.table[self.places[name][0]].shape) == 3
        if name == self.head:
            yield lambda number: _GgufSlot(self, self.places[name], slice(number * HEAD_ROWS, (number + 1) * HEAD_ROWS))
        else:
            yield lambda number: _GgufSlot(self, self.places[name], number if is_stack else None)


class _GgufSlot(Slot):
    def __init__(self, target: GgufTarget, names: list[str], where: Part):
        self.target, self.name, self.where = target, names[0], where
        self.parts = [target.table[name] for name in names]
        self.kind = Kind(self.parts[0].kind)
        self.data = torch.cat([torch.from_numpy(part.read(target.path, where)) for part in self.parts]).numpy()

    def _as_in_file(self, matrix: Tensor) -> Tensor:
        return self.target.layout.in_files_order(self.name, matrix)

    def _as_in_model(self, matrix: Tensor) -> Tensor:
        return self.target.layout.in_models_order(self.name, matrix.to(self.target.device))

    def plain(self) -> Tensor:
        return self._as_in_model(decode(self.kind, torch.from_numpy(self.data)))

    def grid(self, weight: Tensor, importance: Tensor) -> Grid:
        levels = self.target.levels[self.kind]
        own = self._as_in_file(weight), self._as_in_file(importance.expand(weight.shape))
        if BLOCKS[self.kind].has_one_scale:
            scales = best_scales(*own, 32, levels, lambda scales: scales.half().float(), is_signed=True)
            self.data = with_scales(self.kind, self.data, scales.cpu().numpy())
            return Grid(levels, self._as_in_model(for_each_weight(scales, weight.shape)))
        if self.kind in WITH_RANGES:  # any other type keeps llama-quantize's scales
            self.data = with_ranges(self.data, *(part.cpu().numpy() for part in best_ranges(*own, 32, levels)))
        parts = scales_and_offsets(self.kind, self.data, weight.shape)
        return Grid(levels, *(self._as_in_model(torch.from_numpy(part)) for part in parts))

    def store(self, codes: Tensor) -> None:
        data = with_codes(self.kind, self.data, self._as_in_file(codes).cpu().numpy())
        for part, own in zip(self.parts, data.reshape(len(self.parts), -1), strict=True):
            part.write(self.target.path, own, self.where)
