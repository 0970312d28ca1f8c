"""A text file's lines, within the limit on a row's size."""

from collections.abc import Iterator
from typing import IO, Any

from qlora_kit.errors import UserError

MAX_ROW = 2**24  # characters: some four million tokens

Rows = Iterator[tuple[int | None, Any]]  # the line that a row starts on, where it has one, and the row


def pieces(file: IO[str], most: int) -> Iterator[str]:
    """Lines, of which a long one comes in several pieces."""
    is_start = True
    while piece := file.readline(most):
        if "\0" in piece:
            raise UnicodeError("it holds a NUL character")
        yield piece.removeprefix("\ufeff") if is_start else piece  # files that are joined end to end each bring a mark
        is_start = piece.endswith("\n")


def lines(file: IO[str], first: int = 1) -> Iterator[str]:
    for number, line in enumerate(pieces(file, MAX_ROW + 1), first):
        if len(line) > MAX_ROW:
            raise too_long(number)
        yield line or "\n"


def too_long(line: int) -> UserError:
    return UserError(f"line {line}: it is over the limit of {MAX_ROW:,} characters a row.")
