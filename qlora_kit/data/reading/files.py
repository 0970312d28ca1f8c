"""Rows from one file, streamed, exactly as they are written: no cell is converted, and no row gains a key."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from qlora_kit.config import Source
from qlora_kit.data.reading.json_rows import read_json
from qlora_kit.data.reading.lines import Rows, lines
from qlora_kit.data.reading.tables import HeaderCheck, read_delimited, read_sheet
from qlora_kit.errors import UserError

DOCUMENTS = (".txt", ".md")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", *DOCUMENTS)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
TEXT_PIECE = 2**22


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def suffix(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def read_file(path: Path, source: Source, check: HeaderCheck) -> Rows:
    kind = suffix(path)
    if kind not in SUFFIXES:
        raise UserError(f"{path}: can't read '{kind}' files. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(1024):
                yield from ((None, without_nulls(row)) for row in batch.to_pylist())
        elif kind == ".xlsx":
            yield from read_sheet(path, source.subset, check)
        else:
            stream = pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower()))
            with io.TextIOWrapper(io.BufferedReader(stream), source.encoding) as file:
                yield from _read_text_file(file, kind, check)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {source.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its "
            "encoding, such as cp1252 or utf-16: with data.train.encoding= in a config, or else with --encoding."
        ) from None
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    except (OSError, LookupError, SyntaxError, pa.ArrowException) as error:
        raise UserError(f"Can't read {path}: {error}") from None


def _read_text_file(file: IO[str], kind: str, check: HeaderCheck) -> Rows:
    def is_row(keys: Iterable[str]) -> bool:
        try:
            return bool(check(list(keys)))
        except UserError:
            return False

    if kind in (".csv", ".tsv"):
        return read_delimited(lines(file), "\t,;|" if kind == ".tsv" else ",;\t|", check)
    return _read_document(file) if kind in DOCUMENTS else read_json(file, is_row)


def _read_document(file: IO[str]) -> Rows:
    """One document, or for a huge file several, cut at line ends."""
    while piece := file.read(TEXT_PIECE):
        if "\0" in piece:
            raise UnicodeError("it holds a NUL character")
        if (text := piece + file.readline(TEXT_PIECE)).strip():
            yield None, {"text": text}


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the keys of all the others in its column, as nulls. This takes them out again."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
        return [clean(item) for item in value] if isinstance(value, list | tuple) else value

    return {column: clean(value) for column, value in row.items()}
