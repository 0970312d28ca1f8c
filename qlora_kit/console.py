"""Progress goes to standard error, from one process only; standard output is for results."""

import os
import sys
from collections.abc import Sequence

from tqdm.auto import tqdm


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text, sys.stderr)


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text from data or from a model, with the control characters that a terminal would act on spelled out."""
    return text.translate(_CONTROLS)


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
