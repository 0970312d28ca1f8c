"""A file of predictions that grows row by row, and can be taken up again after a kill.

A hidden note beside it says which job it is of, and how much of it is surely whole.
"""

import csv
import fcntl
import io
import json
import os
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from qlora_kit import atomic
from qlora_kit.console import counted
from qlora_kit.data.rows.values import as_json
from qlora_kit.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".csv")
NOTE_EVERY = 2  # seconds
FORMULA = re.compile(r"\s*[=+@\uff1d\uff0b\uff20\uff0d-]|[\t\r]")
PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass
class Predictions:
    path: Path
    rows: int
    cut: int

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        cut = f" In {self.cut:,}, the answer was cut: see `prediction_cut` and --max-new-tokens." if self.cut else ""
        return f"{self.path} has {counted(self.rows, 'row')}.{cut}"


class PredictionFile:
    def __init__(self, path: Path, headers: list[str], job: dict[str, Any]):
        if path.suffix.lower() not in SUFFIXES:
            raise UserError(f"Predictions are written as .jsonl or .csv, and {path.name} is neither.")
        self.path, self.note, self.headers, self.job = path, path.with_name(f".{path.name}.progress"), headers, job
        self.is_csv = path.suffix.lower() == ".csv"
        self.rows = self.cut = self.size = 0
        self.is_finished, self.checksum, self.noted = False, xxhash.xxh3_128(), time.monotonic()

    def __enter__(self) -> "PredictionFile":
        with atomic.writing(self.path), ExitStack() as stack:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = stack.enter_context(self.path.open("ab", buffering=0))
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another process is writing {self.path}.") from None
            if self.path.stat().st_size:
                self._take_up()
            else:
                self._write_note()
            if not self.is_finished:
                self.file.truncate(self.size)  # what is past the note may end in half a row
            self.held = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self.held:
            if not self.is_finished:
                self._commit()

    def add(self, row: dict[str, Any]) -> None:
        if self.is_csv:
            opening = "" if self.rows else "\ufeff" + _csv_line(self.headers)  # the mark tells Excel that it is UTF-8
            text = opening + _csv_line([row.get(header) for header in self.headers])
        else:
            text = as_json(row) + "\n"
        data = text.encode(errors="backslashreplace")
        with atomic.writing(self.path):
            if self.file.write(data) < len(data):
                raise OSError("the disk is full")
        self.checksum.update(data)
        self.rows, self.cut, self.size = self.rows + 1, self.cut + row["prediction_cut"], self.size + len(data)
        if time.monotonic() - self.noted > NOTE_EVERY:
            self._commit()

    def finish(self) -> None:
        self.is_finished = True
        self._commit()

    def _commit(self) -> None:
        with atomic.writing(self.path):
            os.fsync(self.file.fileno())
        self._write_note()

    def _write_note(self) -> None:
        done = {"rows": self.rows, "cut": self.cut, "size": self.size, "checksum": self.checksum.hexdigest()}
        atomic.write_text(self.note, json.dumps({"job": self.job, "is_finished": self.is_finished, **done}))
        self.noted = time.monotonic()

    def _take_up(self) -> None:
        advice = "Nothing is overwritten: remove it, or name another file."
        try:
            note = json.loads(self.note.read_bytes())
        except (OSError, ValueError):
            raise UserError(f"{self.path} already exists. {advice}") from None
        if others := [name for name, value in self.job.items() if note["job"].get(name) != value]:
            raise UserError(f"{self.path} has the predictions of another job (see its {others[0]}). {advice}")
        self.rows, self.cut, self.size, self.is_finished = (note[key] for key in ("rows", "cut", "size", "is_finished"))
        with self.path.open("rb") as file:
            while block := file.read(min(2**20, self.size - file.tell())):
                self.checksum.update(block)
        if self.checksum.hexdigest() != note["checksum"]:
            raise UserError(f"{self.path} has been changed since it was written. {advice}")


def _csv_line(values: list[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = as_json(value) if isinstance(value, dict | list | int | float) else "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text
