"""metrics.jsonl. It is the one file that is appended to, so a crash or a copy may leave any part of it garbled."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from qlora_kit import atomic
from qlora_kit.console import say

FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines that are whole."""
    return [figures for figures in map(_figures, _lines(folder)) if figures]


def repair_metrics(folder: Path, step: int) -> None:
    """Leave the whole lines up to that step. Later ones are from work that no checkpoint kept."""
    path, lines = folder / FILE, _lines(folder)
    kept = {figures["step"]: figures for figures in map(_figures, lines) if figures and figures["step"] <= step}
    text = "".join(json.dumps(figures) + "\n" for figures in kept.values())
    if len(kept) < step:
        say(f"{path} is damaged or missing: it lacks {step - len(kept):,} of {step:,} steps. Training doesn't need it.")
    if not all(map(_figures, lines[:step])):
        with atomic.writing(folder):
            aside = shutil.copyfile(path, folder / f"damaged-metrics-{path.stat().st_mtime_ns}.jsonl")
        say(f"Its garbled lines are taken out, and kept in {aside.name}.")
    if not path.exists() or b"".join(lines) != text.encode():
        atomic.write_text(path, text)


def _lines(folder: Path) -> list[bytes]:
    return (folder / FILE).read_bytes().splitlines(keepends=True) if (folder / FILE).is_file() else []


def _figures(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        figures = json.loads(line)
        is_whole = isinstance(figures, dict) and isinstance(figures.get("step"), int) and "loss" in figures
        if is_whole and all(isinstance(value, int | float | None) for value in figures.values()):
            return figures
    return None
