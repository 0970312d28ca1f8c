"""Progress goes to standard error, from one process only; standard output is for results."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def say(text: str) -> None:
    if is_first_process():
        tqdm.write(printable(text), sys.stderr)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(what: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """A bar in a terminal, and otherwise a line every half minute. Short work shows neither."""
    what, options = printable(what), {"unit": f" {unit}", "leave": False, "disable": not is_first_process()}
    if sys.stderr.isatty():
        return tqdm(items, what, total, delay=2, **options)
    return _Lines(items, what, total, delay=30, mininterval=30, maxinterval=60, ncols=0, position=0, **options)


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # the others would rub out a bar
            print(self, file=sys.stderr)

    def clear(self, nolock: bool = False) -> None:
        pass


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[object], most: int = 20) -> str:
    every = [str(name) for name in names]
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text from data or from a model, with the control characters that a terminal would act on spelled out."""
    return text.translate(_CONTROLS)


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
