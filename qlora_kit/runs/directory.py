"""The run folder: who may write to it, and whether a command continues the run that it holds."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import filelock
import yaml

from qlora_kit import atomic
from qlora_kit.config import Config
from qlora_kit.data.corpus import TEXT_WINDOW
from qlora_kit.errors import UserError
from qlora_kit.runs.provenance import FORMAT, check_format

OURS = ("adapter", "checkpoints", "eval", "metrics.jsonl", "left_out.jsonl", "loss.png", "config.yaml", "run.json")
# Settings that may change between the sittings of one run. The data and the base are compared by content instead.
FREE = (
    *("model", "revision", "output_dir", "trust_remote_code", "tasks", "wandb.", "data.train", "data.eval"),
    *("train.memory_limit", "train.shard_base", "train.save_every", "train.samples", "train.epochs", "train.max_steps"),
)


@dataclass
class Identity:
    """What makes a run the run that it is."""

    config: Config
    model: str
    revision: str | None
    contents: dict[str, str | None]  # hashes, by what they are of
    steps: int
    started: datetime
    text_window: int

    @property
    def settings(self) -> dict[str, Any]:
        """Those that must not change."""
        sections = {name: keys for name, keys in self.config.model_dump(mode="json").items() if isinstance(keys, dict)}
        flat = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
        free = FREE if self.config.train.patience else (*FREE, "train.eval_every")
        return {key: value for key, value in flat.items() if not key.startswith(free)}


@dataclass
class Kept:
    """What a run stays with from its first sitting on. The defaults are a new run's."""

    today: datetime | None = None
    commit: str | None = None  # of the base, even if the model's branch has moved since
    text_window: int | None = TEXT_WINDOW  # None is the model's whole context, as runs of format 1 have it


class RunDirectory:
    def __init__(self, path: Path):
        self.path, self.checkpoints, self.adapter = path, path / "checkpoints", path / "adapter"
        self.info: dict[str, Any] = {}  # run.json

    @contextmanager
    def claimed(self, restart: bool) -> Iterator[None]:
        """The operating system drops the lock with the process, so a killed run leaves none behind."""
        self._read(restart)  # a folder that isn't ours is refused before anything is put in it
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        with atomic.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UserError(f"Another process is training in {self.path}. Stop it, or set output_dir.") from None
        try:
            self._read(restart)
            yield
        finally:
            if made and not (self.path / "run.json").exists():
                atomic.remove(self.path / ".lock")
                with suppress(OSError):
                    for folder in made:
                        folder.rmdir()
            lock.release()

    def _read(self, restart: bool) -> None:
        if not (self.path / "run.json").exists():
            if found := [name for name in OURS if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} has a {found[0]} that is not from a qlora-kit run. Set another output_dir."
                )
            return
        try:
            info = json.loads((self.path / "run.json").read_bytes())
            check_format(info, self.path)
            if missing := {"id", "started", "contents", "settings", "steps", "finished"} - info.keys():
                raise KeyError(min(missing))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.path}/run.json is damaged, or another program's ({error!r}).") from None
        metrics = self.path / "metrics.jsonl"
        has_begun = self.checkpoints.exists() or self.adapter.exists() or (metrics.exists() and metrics.stat().st_size)
        self.info = info if has_begun and not restart else {}

    def kept(self, config: Config) -> Kept:
        if not self.info:
            return Kept()
        commit = self.info["revision"] if not config.revision and self.info.get("model") == config.model else None
        return Kept(datetime.fromisoformat(self.info["started"]), commit, self.info.get("text_window"))

    def is_finished(self, run: Identity) -> bool:
        """Raises if the folder holds another run than this one."""
        if not self.info:
            return False
        old, new = self.info["settings"], run.settings
        changed = [
            f"{key} was {old[key]!r}, and is now {new[key]!r}" for key in new if old.get(key, new[key]) != new[key]
        ]
        if not changed:
            changed = [
                f"the {what} changed" for what, mark in run.contents.items() if self.info["contents"][what] != mark
            ]
        if run.steps < self.info["steps"]:
            changed.append(
                f"it was to take {self.info['steps']:,} steps, and now {run.steps:,} (train.epochs, train.max_steps)"
            )
        if changed:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changed)}. Set another output_dir, or replace that run "
                "with --restart."
            )
        has_ended = self.info["finished"] == "early" or (self.info["finished"] and run.steps == self.info["steps"])
        return bool(has_ended) and self.adapter.exists()

    def begin(self, run: Identity, left_out: list[dict[str, Any]]) -> None:
        """Called once the job is sure to start, so that a mistake in a restart costs no earlier run."""
        with atomic.writing(self.path):
            atomic.sweep(self.checkpoints)
            for name in () if self.info else OURS:
                atomic.remove(self.path / name)
        new = {"format": FORMAT, "id": uuid4().hex[:12], "started": run.started.isoformat()}
        new["text_window"] = run.text_window
        origin = {"model": run.model, "revision": run.revision, "contents": run.contents}
        self.info = new | self.info | origin | {"settings": run.settings, "steps": run.steps}
        self.mark(finished=False)
        config = run.config.model_dump(mode="json") | {"revision": run.revision}
        atomic.write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        if left_out:
            atomic.write_text(self.path / "left_out.jsonl", "".join(json.dumps(row) + "\n" for row in left_out))

    def mark(self, finished: bool | str) -> None:
        self.info["finished"] = finished
        atomic.write_text(self.path / "run.json", json.dumps(self.info, indent=2))
