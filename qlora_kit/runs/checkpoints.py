"""Checkpoints: `step-N/` is an adapter, with what training needs to go on. docs/runs.md describes the format."""

from __future__ import annotations

__lazy_modules__ = ["safetensors.torch", "torch", "qlora_kit.adapters.renaming", "qlora_kit.weights.base"]

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from qlora_kit import atomic
from qlora_kit.adapters.renaming import own_name
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.runs.provenance import FORMAT, check_format, is_as_written
from qlora_kit.weights.base import Base

STATE, TENSORS = "state.json", "tensors.safetensors"


@dataclass
class Progress:
    """The data order, the dropout masks and the learning rate are functions of the seed and `step`."""

    step: int = 0
    elapsed: float = 0
    loss_scale: float = 1
    steps_at_scale: int = 0
    best_loss: float | None = None
    best_step: int = 0
    validations_since_best: int = 0
    budget: int = 0  # the planner's room, so that a resumed run makes the same packs and rounds alike


@dataclass
class Checkpoint:
    progress: Progress
    tensors: dict[str, Tensor]
    layout: list[str]  # the adapters' names, in their order in the flat tensors
    checksum: str = ""


class Damaged(Exception):
    pass


def save_checkpoint(folder: Path, saved: Checkpoint, write_adapter: Callable[[Path], None], keep: int | None) -> None:
    path = folder / f"step-{saved.progress.step}"
    if path.exists():
        return
    tensors = {name: tensor.cpu() for name, tensor in saved.tensors.items()}
    state = {"format": FORMAT, "progress": asdict(saved.progress), "layout": saved.layout}
    with atomic.staged(path) as stage:
        write_adapter(stage)
        save_file(tensors, stage / TENSORS)
        (stage / STATE).write_text(json.dumps(state | {"checksum": _checksum(state, tensors)}, indent=1))
    for old in checkpoints(folder)[keep:] if keep else ():
        if is_as_written(old, besides=(STATE, TENSORS)):
            atomic.remove(old)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / STATE).read_bytes())
        check_format(state, path)
        tensors, checksum = load_file(path / TENSORS, backend="pread"), state.pop("checksum")
        if checksum != _checksum(state, tensors):
            raise ValueError("its content doesn't match its checksum")
    except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
        raise Damaged(error) from None
    return Checkpoint(Progress(**state["progress"]), tensors, state["layout"], checksum)


def load_checkpoint(folder: Path, layout: list[str], base: Base) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are set aside, never deleted."""
    damaged = []
    for path in checkpoints(folder):
        try:
            saved = read_checkpoint(path)
        except Damaged as error:
            damaged.append((path, error))
            continue
        if [own_name(base, name) for name in saved.layout] != layout:
            raise UserError(f"{path} holds other adapters than the model has now. Has a library renamed its layers?")
        for other, reason in damaged:
            aside = other.rename(other.with_name(f"damaged-{other.name}-{other.stat().st_mtime_ns}"))
            say(f"The checkpoint {other} is damaged ({reason}). It is now {aside.name}; resuming from {path.name}.")
        return saved
    if damaged:
        raise UserError(
            f"The checkpoint {damaged[0][0]} is damaged ({damaged[0][1]}), and there is no whole one before it. "
            "Restore it from a copy, or start over with --restart."
        )
    return None


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))


def _checksum(state: dict[str, object], tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(json.dumps(state).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).numpy())
    return digest.hexdigest()
