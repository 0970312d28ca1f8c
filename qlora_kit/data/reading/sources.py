"""Where rows come from: a source in the config stands for files, a hub data set, or rows passed in Python."""

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from qlora_kit.checksums import checksum
from qlora_kit.config import Source
from qlora_kit.console import listed, say
from qlora_kit.data.reading.files import SUFFIXES, read_file, suffix, without_nulls
from qlora_kit.data.reading.lines import Rows
from qlora_kit.data.reading.tables import HeaderCheck
from qlora_kit.data.rows.values import as_json
from qlora_kit.errors import UserError

HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")  # names of splits, the fittest for validation first


@dataclass
class Part:
    """One file or data set."""

    name: str
    fingerprint: str  # changes whenever the content does
    rows: Callable[[], Rows]
    has_changed: Callable[[], bool] = lambda: False  # since the fingerprint was taken


def open_source(source: Source, check: HeaderCheck, is_training: bool = True) -> list[Part]:
    if source.rows is not None:
        return [_in_memory(source.path, source.rows)]
    path = Path(source.path).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_from_datasets(source, is_training, saved=path)]
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = _files_in(path, source, is_training)
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and suffix(path) not in SUFFIXES:
        return [_from_datasets(source, is_training)]
    else:
        files = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if Path(name).is_file()]
    if not files:
        raise UserError(f"No data file found at '{source.path}' (from {Path.cwd()}). Kinds: {', '.join(SUFFIXES)}.")
    return [_file(file, source, check) for file in files]


def _files_in(folder: Path, source: Source, is_training: bool) -> list[Path]:
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    kept = [name for name in names if suffix(name) in SUFFIXES and name.stem.upper() not in ("README", "LICENSE")]
    kept = [name for name in kept if not name.name.startswith("~$")]  # Excel's, for a workbook that is open
    splits = {name: set(re.findall("[a-z]+", str(name).lower().replace("training", "train"))) for name in kept}
    present = [split for split in ("train", *HELD_OUT) if any(split in words for words in splits.values())]
    if "train" in present or (source.split and (present or source.split != "train")):
        wanted = source.split or _default_split(present, is_training, source.path)
        if wanted == "train":  # and the files that are of no split
            kept = [name for name in kept if "train" in splits[name] or not splits[name] & set(HELD_OUT)]
        else:
            kept = [name for name in kept if re.search(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", str(name).lower())]
        if not kept:
            raise UserError(f"{folder} has no file of the split '{wanted}'. It has: {listed(names)}.")
    if skipped := [name for name in names if name not in set(kept)]:
        say(f"Skipping in {folder}, as no data or of another split: {listed(skipped)}.")
    return [folder / name for name in kept]


def _default_split(present: Iterable[str], is_training: bool, path: str) -> str:
    if is_training:
        return "train"
    for name in HELD_OUT:
        if fitting := [split for split in present if name in split.lower().split("_")]:
            return fitting[0]
    raise UserError(
        f"'{path}' has no validation or test split, only: {listed(present)}. Name one with `split`, or hold out a "
        "part of the training data, such as with data.eval=0.05."
    )


def _file(path: Path, source: Source, check: HeaderCheck) -> Part:
    def state() -> tuple[int, ...]:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    try:
        before = state(), checksum(path)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    fingerprint = repr((suffix(path), source.encoding, source.subset, before[1]))
    rows = partial(read_file, path, source, check)
    return Part(str(path), fingerprint, rows, lambda: not path.exists() or (state(), checksum(path)) != before)


def _in_memory(name: str, rows: Any) -> Part:
    if hasattr(rows, "column_names"):
        return _dataset(name, rows)
    if hasattr(rows, "iloc"):  # a pandas DataFrame
        frame = rows.reset_index() if any(rows.index.names) else rows
        if frame.columns.has_duplicates:
            raise UserError(f"Two columns of the DataFrame are named '{frame.columns[frame.columns.duplicated()][0]}'.")
        rows = [without_nulls(row) for row in frame.astype(object).where(frame.notna(), None).to_dict("records")]
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(as_json(row).encode(errors="backslashreplace"))
    return Part(name, digest.hexdigest(), lambda: ((None, row) for row in rows))


def _from_datasets(source: Source, is_training: bool, saved: Path | None = None) -> Part:
    import datasets

    options = {"revision": source.revision}
    try:
        if saved:
            dataset = datasets.load_from_disk(str(saved))
            if isinstance(dataset, dict):
                dataset = dataset[source.split or _default_split(dataset, is_training, source.path)]
        else:
            present = (
                []
                if source.split or is_training
                else datasets.get_dataset_split_names(source.path, source.subset, **options)
            )
            split = source.split or _default_split(present, is_training, source.path)
            dataset = datasets.load_dataset(source.path, source.subset, split=split, **options)
    except UserError:
        raise
    except Exception as error:  # the library, the hub client and its transport each raise their own
        raise UserError(f"'{source.path}' is not a file, and did not load as a data set: {error}") from None
    return _dataset(source.path, dataset)


def _dataset(name: str, dataset: Any) -> Part:
    if not hasattr(dataset, "_fingerprint"):
        raise UserError(f"Pass one split of a data set, as a datasets.Dataset; got {type(dataset).__name__}.")
    labels = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "int2str")}
    for column, kind in dataset.features.items():
        if getattr(kind, "decode", False):  # images and sounds stay bytes, which needs no library
            dataset = dataset.cast_column(column, type(kind)(decode=False))

    def rows() -> Rows:
        for row in dataset if dataset.format["type"] in (None, "custom") else dataset.with_format(None):
            named = {column: names[row[column]] if row[column] >= 0 else None for column, names in labels.items()}
            yield None, without_nulls(row | named)

    return Part(name, dataset._fingerprint, rows)
