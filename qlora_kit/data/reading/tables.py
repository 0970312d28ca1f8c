"""Rows from CSV files and spreadsheets. Every cell is text, as it was typed or is shown."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qlora_kit.data.reading.lines import MAX_ROW, Rows
from qlora_kit.data.rows.columns import UnclearColumns
from qlora_kit.errors import UserError

HEADER_WITHIN = 30  # lines

# Gives the number of the cells that it would read as columns, or raises if they are no header.
HeaderCheck = Callable[[list[str]], int]


def read_delimited(lines: Iterator[str], delimiters: str, check: HeaderCheck) -> Rows:
    top = list(islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    csv.field_size_limit(MAX_ROW)
    tried = [sorted(delimiters, key=lambda delimiter: delimiter not in line) for line in top]
    readings = [
        [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for delimiter in choices]
        for line, choices in zip(top, tried, strict=True)
    ]
    above, choice = _find_header(readings, check)
    delimiter, header = tried[above][choice], readings[above][choice]
    is_spaced = f"{delimiter} " in top[above]  # typed as `a, b`, so the spaces are not part of the cells
    records = _records(chain(top[above + 1 :], lines), above + 2, delimiter, is_spaced, len(header))
    advice = f" A cell that holds {delimiter!r} or a line break must be in double quotes."
    yield from _named(records, header, advice)


def read_sheet(path: Path, name: str | None, check: HeaderCheck) -> Rows:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        raise OSError(f"it is damaged, or no Excel workbook ({error})") from None
    sheets = {
        s.title: s
        for s in book.worksheets
        if s.title == name or (s.sheet_state == "visible" and any(map(any, s.values)))
    }
    if not name and len(sheets) > 1:
        sheets = {title: sheet for title, sheet in sheets.items() if not _is_notes(sheet, check)} or sheets
    if name not in sheets and (name or len(sheets) > 1):
        raise UserError(
            f"save one of its sheets as a file of its own, or choose it with `subset`, such as data.train.subset=NAME: "
            f"{', '.join(sheets)}."
        )
    for sheet in [sheets[name]] if name else sheets.values():
        sheet.reset_dimensions()  # some programs state them wrongly
        records = enumerate(([_shown(cell) for cell in cells] for cells in sheet.iter_rows()), 1)
        top = list(islice(records, HEADER_WITHIN))
        above, _ = _find_header([[cells] for _, cells in top], check)
        header = top[above][1]
        padded = (
            (number, cells + [""] * (len(header) - len(cells))) for number, cells in chain(top[above + 1 :], records)
        )
        yield from _named(padded, header, "")
    book.close()


def _is_notes(sheet: Any, check: HeaderCheck) -> bool:
    """Such as a "Read me": one cell to a row, and none of them a header."""
    rows = [[str(value) for value in values if value is not None] for values in islice(sheet.values, HEADER_WITHIN)]
    for cells in rows:
        with suppress(UserError):
            if len(cells) > 1 or check(cells):
                return False
    return True


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if cell.data_type == "e":
        raise UserError(f"cell {cell.coordinate}: its formula gives {value}.")
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if not (shown := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format)):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    thousands, zeros, decimals, percent = shown.groups("")
    width = len(zeros) + (len(decimals) + 1 if decimals else 0)
    return f"{value:0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}}"


def _find_header(readings: list[list[list[str]]], check: HeaderCheck) -> tuple[int, int]:
    """The first line that names a known shape, and which of its readings does. That skips any title above it."""
    widths = [max(sum(map(bool, cells)) for cells in choices) for choices in readings]
    for above, choices in enumerate(readings):
        for choice, cells in enumerate(choices):
            try:
                columns = check(cells)
            except UnclearColumns as error:
                raise UserError(f"line {above + 1}: {error}") from None
            except UserError:
                continue
            # One word, such as `text`, may well be a cell of a table whose header we don't know.
            if columns > 1 or above == 0 or widths[above - 1] < widths[above] or _is_hint(readings[above - 1]):
                return above, choice
    above = next((index for index, width in enumerate(widths) if width > 1), 0)
    choice = max(range(len(readings[above])), key=lambda index: sum(map(bool, readings[above][index])) > 1)
    try:
        check(readings[above][choice])
    except UserError as error:
        raise UserError(f"line {above + 1}: {error}") from None
    return above, choice


def _is_hint(choices: list[list[str]]) -> bool:
    """Excel's `sep=;`"""
    return any(cells and cells[0].startswith("sep=") for cells in choices)


def _records(
    lines: Iterator[str], number: int, delimiter: str, is_spaced: bool, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on. A TSV file often quotes nothing, and then a quote in it is text."""
    waiting: deque[str] = deque()
    taken: list[str] = []

    def feed() -> str:
        taken.append(waiting.popleft() if waiting else next(lines, ""))
        return taken[-1]

    while True:
        reader = csv.reader(iter(feed, ""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                if len(taken) > 1 and all(_is_whole_row(line, delimiter, is_spaced, width) for line in taken):
                    raise csv.Error(f"a double quote here is not closed until line {number + len(taken) - 1}")
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            if delimiter != "\t":
                raise UserError(f"line {number}: {error}. Check the double quotes in this row.") from None
            yield number, taken[0].rstrip("\n").split("\t")
            waiting.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def _is_whole_row(line: str, delimiter: str, is_spaced: bool, width: int) -> bool:
    """If every line of a quoted cell is one, a stray quote has swallowed rows. In prose, a space follows a comma."""
    separators = line.count(delimiter) - (0 if is_spaced or delimiter == "\t" else line.count(f"{delimiter} "))
    return width > 1 and separators == width - 1


def _named(records: Iterable[tuple[int, list[str]]], header: list[str], advice: str) -> Rows:
    for number, cells in records:
        if sorted(cells) == sorted(header):  # files that are joined end to end repeat it
            header = cells
        elif "".join(cells[len(header) :]).strip() or ("".join(cells).strip() and any(header[len(cells) :])):
            raise UserError(f"line {number}: it has {len(cells)} cells, and the header has {len(header)}.{advice}")
        elif "".join(cells).strip():
            names = (name or f"column {place}" for place, name in enumerate(header, 1))
            yield number, {name: cell for name, given, cell in zip(names, header, cells, strict=False) if given or cell}
