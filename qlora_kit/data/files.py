"""Rows from one file, streamed, exactly as they are written: no cell is converted, and no row gains a key."""

import csv
import gzip
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from qlora_kit.data.shapes import MAX_NESTING, find_shape
from qlora_kit.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md")
MAX_ROW = 2**24  # characters: some four million tokens
TEXT_PIECE = 2**22
HEADER_WITHIN = 30  # lines

Rows = Iterator[tuple[int | None, Any]]  # the line that a row starts on, where it has one, and the row


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, encoding: str, columns: Mapping[Any, str]) -> Rows:
    kind = suffix(path)
    if kind not in SUFFIXES:
        raise UserError(f"{path}: can't read '{kind}' files. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(1024):
                yield from ((None, without_nulls(row)) for row in batch.to_pylist())
            return
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding) as file:
            if kind in (".csv", ".tsv"):
                yield from _table(file, "\t,;|" if kind == ".tsv" else ",;\t|", columns)
            elif kind in (".txt", ".md"):
                yield from _text(file)
            else:
                yield from _json(file)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its encoding, "
            "such as data.train.encoding=cp1252 or utf-16."
        ) from None
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    except (OSError, EOFError, LookupError, pa.ArrowException) as error:
        raise UserError(f"Can't read {path}: {error}") from None


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the keys of all the others in its column, as nulls. This takes them out again."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {column: clean(value) for column, value in row.items()}


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise UserError(f"line {number}: it is over the limit of {MAX_ROW:,} characters a row.")
        if "\0" in line:
            raise UnicodeError(f"line {number} holds a NUL character")
        yield line


def _text(file: IO[str]) -> Rows:
    """One document, or for a huge file several, cut at line ends."""
    while piece := file.read(TEXT_PIECE):
        if "\0" in piece:
            raise UnicodeError("it holds a NUL character")
        yield None, {"text": piece + file.readline(TEXT_PIECE)}


def _json(file: IO[str]) -> Rows:
    """JSON Lines or one JSON value, told apart by content, since `.json` is used for both."""
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        yield from _rows_in(_decode(file.read(), 1), None)
        return
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield from _rows_in(_decode(line, number), number)


def _rows_in(value: Any, line: int | None) -> Rows:
    if isinstance(value, dict) and len(value) == 1 and isinstance(value.get("data"), list):
        return ((None, row) for row in value["data"])
    return ((None, row) for row in value) if line is None and isinstance(value, list) else iter([(line, value)])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key '{max(value, key=names.count)}' is repeated")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"line {line + error.lineno - 1}: not valid JSON: {error.msg}, column {error.colno}.") from None
    except ValueError as error:
        raise UserError(f"line {line}: {error}.") from None
    except RecursionError:
        raise UserError(f"line {line}: its nesting is over the limit of {MAX_NESTING} levels.") from None


def _table(file: IO[str], delimiters: str, columns: Mapping[Any, str]) -> Rows:
    lines = _lines(file)
    top = list(islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    csv.field_size_limit(MAX_ROW)
    above, delimiter, header = _header(top, delimiters, columns)
    is_spaced = f"{delimiter} " in top[above]  # typed as `a, b`, so the spaces are not part of the cells
    reader = csv.reader(chain(top[above + 1 :], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if "".join(cells).strip() and cells != header:  # files joined end to end repeat their header
                if "".join(cells[len(header) :]).strip() or any(header[len(cells) :]):
                    raise UserError(
                        f"line {line}: it has {len(cells)} cells, and the header has {len(header)}. "
                        f"A cell that holds {delimiter!r} or a line break must be in double quotes."
                    )
                yield line, dict(zip(header, cells, strict=False))
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(f"line {line}: {error}. Check the double quotes in this row.") from None


def _header(top: list[str], delimiters: str, columns: Mapping[Any, str]) -> tuple[int, str, list[str]]:
    """The header is the first line that names a known shape. That settles the delimiter too, and skips any title."""
    readings = [
        (above, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for above, line in enumerate(top)
        for delimiter in sorted(delimiters, key=lambda delimiter: delimiter not in line)
    ]
    for reading in readings:
        with suppress(UserError):
            find_shape(reading[2], columns)
            return reading
    likeliest = next((reading for reading in readings if sum(map(bool, reading[2])) > 1), readings[0])
    try:
        find_shape(likeliest[2], columns)
    except UserError as error:
        raise UserError(f"line {likeliest[0] + 1}: {error}") from None
    return likeliest
