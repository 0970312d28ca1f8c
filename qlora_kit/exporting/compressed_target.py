"""compressed-tensors' INT4 and NVFP4, with 16-bit activations, as targets of calibration. The library packs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import Tensor

from qlora_kit.calibration.grids import Grid, Levels, best_scales, for_each_weight
from qlora_kit.calibration.target import Slot, Slots, Target
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.exporting.compressed import Layers
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import Tensors
from qlora_kit.weights.stack_files import read_expert, stack_files
from qlora_kit.weights.supplier import read_linear

FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# A block's largest weight may also go to the level 4, below which the levels lie closer.
FP4_FACTORS = (0.85, 0.92, 1, 1.08, 1.17, 1.27, 1.38, 1.5)


def scheme_for(format: str, layers: Layers) -> Any:
    """Groups must divide every layer's width."""
    scheme = preset_name_to_scheme("W4A16" if format == "int4" else "NVFP4A16", ["Linear"]).model_copy(deep=True)
    scheme.format = "pack-quantized" if format == "int4" else "nvfp4-pack-quantized"
    sizes = [
        size for size in ((128, 64, 32) if format == "int4" else (16,)) if not any(w % size for w in layers.widths)
    ]
    if not sizes:
        raise UserError(f"{format} has no group size that divides this model's widths, {sorted(layers.widths)}.")
    if sizes[0] != scheme.weights.group_size:
        say(f"Groups are of {sizes[0]}, since {scheme.weights.group_size} doesn't divide this model's widths.")
    scheme.weights.group_size = sizes[0]
    return scheme


class CompressedTarget(Target):
    """What is rounded waits in `folder`, until the checkpoint is written."""

    def __init__(self, folder: Path, base: Base, layers: Layers, scheme: Any):
        self.folder, self.base, self.layers, self.scheme = folder, base, layers, scheme
        self.names = [name for name in base.rounded_names if name not in base.stacks or layers.has_experts]
        self.is_float, self.files = scheme.weights.type == "float", stack_files(base)
        values = [*FP4, *(-value for value in FP4)] if self.is_float else range(-8, 8)
        self.levels = Levels(torch.tensor(values), base.backend.device)
        self.compressor = BaseCompressor.get_value_from_registry(scheme.format)
        self._largest_in = cache(self._find_largest)

    def _find_largest(self, module: str) -> Tensor:
        """Servers fuse a module's projections, which then must have one global scale."""
        own = [name for name in self.names if name.rsplit(".", 2)[0] == module and name not in self.files]
        return torch.stack([read_linear(self.base, name).abs().max() for name in own]).max()

    def _slot(self, name: str, number: int) -> "_CompressedSlot":
        is_stack, overall = name in self.files, None
        weight = read_expert(self.base, self.files[name], number) if is_stack else read_linear(self.base, name)
        if self.is_float:
            largest = weight.abs().max() if is_stack else self._largest_in(name.rsplit(".", 2)[0])
            overall = generate_gparam(-largest.float()[None], largest.float()[None]).to(self.base.backend.device)
        return _CompressedSlot(self, weight.to(self.base.backend.device), overall, self.layers.keys_of(name, number))

    @contextmanager
    def opened(self, name: str) -> Iterator[Slots]:
        slots: dict[int, _CompressedSlot] = {}

        def slot(number: int) -> Slot:
            slots[number] = self._slot(name, number)
            return slots[number]

        yield slot
        tensors: Tensors = {}
        for number in range(self.files[name].shape[0] if name in self.files else 1):
            tensors |= (slots.get(number) or self._slot(name, number)).tensors()
        save_file(tensors, self.folder / name)

    def tensors(self, name: str) -> Tensors:
        """By their keys in the checkpoint. One that calibration has not opened is rounded plainly."""
        if not (self.folder / name).exists():
            with self.opened(name):
                pass
        return load_file(self.folder / name)


class _CompressedSlot(Slot):
    def __init__(self, target: CompressedTarget, weight: Tensor, overall: Tensor | None, keys: list[str]):
        self.target, self.overall, self.keys = target, overall, keys
        self.size, self.dtype = target.scheme.weights.group_size, weight.dtype
        lowest, highest = weight.unflatten(1, (-1, self.size)).aminmax(dim=2)
        self._pack(weight, calculate_qparams(lowest, highest, target.scheme.weights, overall)[0])

    def _pack(self, weight: Tensor, scales: Tensor) -> None:
        overall = {} if self.overall is None else {"weight_global_scale": self.overall}
        pieces = zip(*(each.chunk(len(self.keys)) for each in (weight.float(), scales.float())), strict=True)
        given = [{"weight": own, "weight_scale": own_scales} | overall for own, own_scales in pieces]
        self.packed = [self.target.compressor.compress(each, self.target.scheme) for each in given]
        for each in self.packed if self.overall is None else ():
            each["weight_scale"] = each["weight_scale"].to(self.dtype)

    def plain(self) -> Tensor:
        return torch.cat(
            [self.target.compressor.decompress(each, self.target.scheme)["weight"] for each in self.packed]
        )

    def grid(self, weight: Tensor, importance: Tensor) -> Grid:
        levels, overall = self.target.levels, self.overall
        if overall is None:
            scales = self.scales = best_scales(
                weight, importance, self.size, levels, lambda s: s.to(self.dtype).float()
            )
        else:

            def storable(scales: Tensor) -> Tensor:
                return (scales * overall).clamp(2**-9, 448).to(torch.float8_e4m3fn).float() / overall

            scales = best_scales(weight, importance, self.size, levels, storable, FP4_FACTORS)
            self.scales = (scales * overall).to(torch.float8_e4m3fn)
        self.latest = Grid(levels, for_each_weight(scales, weight.shape))
        return self.latest

    def store(self, codes: Tensor) -> None:
        """The library rounds again, and finds each weight on a level."""
        self._pack(self.latest.values(codes), self.scales.view(len(codes), -1))
        del self.latest

    def tensors(self) -> Tensors:
        return {
            key.removesuffix("weight") + part: tensor.cpu().clone()
            for key, own in zip(self.keys, self.packed, strict=True)
            for part, tensor in own.items()
        }
