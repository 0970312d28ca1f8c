"""Where rows come from: a source in the config stands for files, a hub data set, or rows passed in Python."""

import glob
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from qlora_kit.config import Source
from qlora_kit.data.files import SUFFIXES, Rows, read_file, suffix, without_nulls
from qlora_kit.errors import UserError


@dataclass
class Part:
    """One file or data set."""

    name: str
    fingerprint: str  # changes whenever the content does
    rows: Callable[[], Rows]


def open_source(source: Source, columns: Mapping[Any, str]) -> list[Part]:
    if source.rows is not None:
        return [_in_memory(source.path, source.rows)]
    path = Path(source.path).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_from_datasets(source, saved=path)]
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path)) and file.is_file()]
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and suffix(path) not in SUFFIXES:
        return [_from_datasets(source)]
    else:
        files = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if Path(name).is_file()]
    if not files:
        raise UserError(f"No data file found at '{source.path}' (from {Path.cwd()}). Kinds: {', '.join(SUFFIXES)}.")
    return [
        Part(
            str(file), suffix(file) + source.encoding + _hash(file), partial(read_file, file, source.encoding, columns)
        )
        for file in files
    ]


def _is_data(file: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.parts)
    return suffix(file) in SUFFIXES and not hidden and file.stem.upper() not in ("README", "LICENSE")


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _in_memory(name: str, rows: Any) -> Part:
    if hasattr(rows, "column_names"):
        return _dataset(name, rows)
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(json.dumps(row, default=str).encode())
    return Part(name, digest.hexdigest(), lambda: ((None, row) for row in rows))


def _from_datasets(source: Source, saved: Path | None = None) -> Part:
    import datasets

    try:
        if saved:
            dataset = datasets.load_from_disk(str(saved))
            dataset = dataset[source.split] if isinstance(dataset, dict) else dataset
        else:
            dataset = datasets.load_dataset(source.path, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # the library, the hub client and its transport each raise their own
        raise UserError(f"'{source.path}' is not a file, and did not load as a data set: {error}") from None
    return _dataset(source.path, dataset)


def _dataset(name: str, dataset: Any) -> Part:
    if not hasattr(dataset, "_fingerprint"):
        raise UserError(f"Pass one split of a data set, as a datasets.Dataset; got {type(dataset).__name__}.")
    labels = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "int2str")}

    def rows() -> Rows:
        for row in dataset if dataset.format["type"] in (None, "custom") else dataset.with_format(None):
            named = {column: names[row[column]] if row[column] >= 0 else None for column, names in labels.items()}
            yield None, without_nulls(row | named)

    return Part(name, dataset._fingerprint, rows)
