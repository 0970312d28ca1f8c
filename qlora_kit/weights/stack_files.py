"""Where a checkpoint keeps each stack of experts, and reading it from there one expert at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from qlora_kit.errors import UserError
from qlora_kit.weights.base import Base
from qlora_kit.weights.rounding import quantize, quantize_stack
from qlora_kit.weights.stacks import FourBitStack, PlainStack, SeparateStack, Stack
from qlora_kit.weights.structure import stack_names

STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])  # transformers' operations on separate experts


@dataclass
class StackFile:
    """Either one tensor has all the experts, or each has its own, which lie above each other in the model."""

    shape: torch.Size  # of the model's parameter
    fused: str | None
    separate: list[list[str]]
    is_turned: bool = False  # each expert is transposed, from how the model has it

    @property
    def keys(self) -> list[str]:
        return [self.fused] if self.fused else [key for own in self.separate for key in own]

    def pieces(self, expert: int) -> list[tuple[str, int | None]]:
        """Each one's key, and its place in that tensor."""
        return [(self.fused, expert)] if self.fused else [(key, None) for key in self.separate[expert]]


def stack_files(base: Base) -> dict[str, StackFile]:
    """By the parameters' names. A few families' stacks are missing, since only transformers can convert them."""
    shapes = {f"{name}.{part}": getattr(m, part).shape for name, m in base.experts.items() for part in stack_names(m)}
    keys = defaultdict(list)
    for key, (name, _) in base.destinations.items():
        if name in shapes:
            keys[name].append(key)
    files = {name: _stack_file(base, own, shapes[name]) for name, own in keys.items()}
    return {name: file for name, file in files.items() if file}


def _stack_file(base: Base, keys: list[str], shape: torch.Size) -> StackFile | None:
    conversion = base.destinations[keys[0]][1]
    operations = [type(operation).__name__ for operation in conversion.operations] if conversion else []
    if operations in STACKING:
        by_number = defaultdict(list)
        for key in sorted(keys, key=lambda key: base.destinations[key][1].place):  # type: ignore[union-attr]
            by_number[int(re.findall(r"\.(\d+)\.", key)[-1])].append(key)
        if sorted(by_number) != list(range(shape[0])) or len(keys) != shape[0] * len(operations):
            raise UserError(f"The checkpoint '{base.repo.name}' lacks some of the experts beside {keys[0]}.")
        return StackFile(shape, None, [by_number[number] for number in range(shape[0])])
    if len(keys) > 1 or operations not in ([], ["Transpose"]):
        return None
    stored = base.reader.stored_shape(next(iter(base.reader.encoded.get(keys[0], {0: keys[0]}).values())))
    if stored and stored[0] != shape[0]:
        raise _misfit(base, keys[0])
    if not conversion:
        return StackFile(shape, keys[0], [])
    is_always = not conversion.operations[0].check_dims
    return StackFile(shape, keys[0], [], is_always or base.reader.stored_shape(keys[0]) != list(shape))


def separate_names(base: Base, part: str) -> list[str]:
    """What transformers would read that stack from if each expert had tensors of its own, such as `up_proj.weight`."""
    for transform in get_model_conversion_mapping(base.skeleton):
        operations = [type(operation).__name__ for operation in getattr(transform, "operations", ())]
        if operations in STACKING and transform.target_patterns[0].endswith(f".{part}"):
            return [pattern.rpartition("*.")[2] for pattern in transform.source_patterns]
    return []


def _misfit(base: Base, key: str) -> UserError:
    return UserError(f"{key} in '{base.repo.name}' doesn't have the shape that its config gives.")


def read_expert(base: Base, file: StackFile, expert: int) -> Tensor:
    """Dense, on the host, and as the model has it."""
    pieces = [base.reader.dense(key, place) for key, place in file.pieces(expert)]
    if len({piece.shape for piece in pieces}) > 1:
        raise _misfit(base, file.keys[0])
    weight = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    weight = weight.T if file.is_turned else weight
    if weight.shape != file.shape[1:]:
        raise _misfit(base, file.pieces(expert)[0][0])
    return weight


def load_stack(base: Base, name: str, file: StackFile | None, converted: Tensor) -> Stack:
    """`converted` is what transformers has loaded, which counts only if there is no file."""
    device, shape = base.backend.device, converted.shape
    experts = (read_expert(base, file, number) if file else converted[number] for number in range(shape[0]))
    if base.to_4bit and name in base.stacks:
        return in_4bit(base, experts, shape, device)
    is_kept = base.quantization.type == "none" and name in base.stacks
    if file and is_kept and all(map(base.reader.is_encoded, file.keys)):
        next(experts)  # checks its shape
        pieces = [[base.reader.quantized(key, device, place) for key, place in file.pieces(n)] for n in range(shape[0])]
        return SeparateStack(pieces, file.is_turned != base.format.turns_experts, device).joined()
    stack = torch.empty(shape, dtype=base.dtype, device=device)
    for number, expert in enumerate(experts):
        stack[number] = expert
    return PlainStack(stack)


def in_4bit(base: Base, experts: Iterable[Tensor], shape: torch.Size, device: torch.device) -> Stack:
    """Training and export both call this, so they see the very same weights."""
    settings = base.quantization
    rounded: Iterator[Tensor] = (expert.to(device, base.rounded_to).to(base.dtype) for expert in experts)
    if shape[1:].numel() % settings.block_size:
        return SeparateStack([[quantize(expert, settings)] for expert in rounded], False, device)
    return FourBitStack(quantize_stack(rounded, shape, settings))
