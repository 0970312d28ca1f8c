"""The run folder: who may write to it, and whether a command continues the run that it holds."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import filelock
import yaml

from qlora_kit import atomic
from qlora_kit.config import Config
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.runs.checkpoints import STATE, checkpoints
from qlora_kit.runs.identity import DamagedRun, Ending, Identity, Info, Kept, read_info
from qlora_kit.runs.provenance import FILE, FORMAT, Provenance, is_as_written
from qlora_kit.weights.base import Codes
from qlora_kit.weights.calibrated import CALIBRATED, share_codes

RESULTS = ("adapter", "checkpoints", "eval", CALIBRATED)
RECORDS = ("metrics.jsonl", "left_out.jsonl", "loss.png", "config.yaml", "run.json")


class RunDirectory:
    def __init__(self, path: Path):
        self.path, self.checkpoints, self.adapter = path, path / "checkpoints", path / "adapter"
        self.info: Info | None = None  # of the run that this command continues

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
            for name in (".", "checkpoints", "eval", "earlier"):
                atomic.sweep(self.path / name)
            yield
        finally:
            if made and not (self.path / "run.json").exists():
                atomic.remove(self.path / ".lock")
                with suppress(OSError):
                    for folder in made:
                        folder.rmdir()
            lock.release()

    def _read(self, restart: bool) -> None:
        self.info = None
        try:
            info = read_info(self.path)
        except DamagedRun as error:
            found = [name for name in RESULTS + RECORDS if (self.path / name).exists()]
            is_ours = (self.adapter / FILE).is_file() or any(self.checkpoints.glob(f"step-*/{STATE}"))
            if found and not is_ours:
                cause = (
                    error if "run.json" in found else f"{self.path} has a {found[0]} that is not from a qlora-kit run."
                )
                raise UserError(f"{cause} Set another output_dir.") from None
            if found and not restart:
                raise UserError(f"{error} Without it the run can't resume. {self._ways_on()}") from None
            return
        if self._has_begun() and not restart:
            self.info = info

    def _has_begun(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return self.checkpoints.exists() or self.adapter.exists() or (metrics.exists() and metrics.stat().st_size > 0)

    def _ways_on(self) -> str:
        start_anew = "--restart moves it aside, and starts anew."
        if not (saved := [self.path] if self.adapter.exists() else checkpoints(self.checkpoints)):
            return f"Set another output_dir; or {start_anew}"
        return f"To go on from its weights, set lora.init_from={saved[0]} and another output_dir. Or {start_anew}"

    def kept(self, config: Config) -> Kept:
        if not (info := self.info):
            return Kept()
        commit = info.revision if not config.revision and info.model == config.model else None
        return Kept(info.started, commit, info.text_window, info.inherits, info.plain_experts, info.objective)

    def finished(self, run: Identity) -> Path | None:
        """Where that run lies finished, if it does. Raises if the folder holds another, or one that can't go on."""
        if not (info := self.info):
            return None
        if changed := run.differences(info):
            raise UserError(f"{self.path} holds another run: {'; '.join(changed)}. {self._ways_on()}")
        if run.steps in info.ends:
            folder = self.path / info.ends[run.steps]
            say(f"That run is finished, and is in {folder}. {self.path} holds its extension to {info.steps:,} steps.")
            return folder
        has_ended = info.finished == "early" or (info.finished and run.steps == info.steps)
        damage = self._damage()
        if has_ended and not damage:
            say(self.notice_of_end(run.config))
            return self.path
        if (info.finished or self.adapter.exists()) and not checkpoints(self.checkpoints):
            advice = f"{damage} Or start anew with --restart." if damage else self._ways_on()
            raise UserError(f"The run in {self.path} has no checkpoint left to go on from. {advice}")
        if has_ended:
            say(f"{damage} It is made again from the last checkpoint.")
        return None

    def notice_of_end(self, config: Config) -> str:
        if self.info and self.info.finished == "early":
            return f"The run in {self.path} is finished: its validation loss stopped falling. {self._ways_on()}"
        if not checkpoints(self.checkpoints):
            return f"The run in {self.path} is finished. {self._ways_on()}"
        key = "train.max_steps" if config.train.max_steps else "train.epochs"
        return f"The run in {self.path} is finished. Raise {key} to train it longer."

    def _damage(self) -> str | None:
        adapter = Repo(str(self.adapter.resolve()))
        try:
            if not (provenance := Provenance.read(adapter)) or not adapter.json("adapter_config.json"):
                return f"The adapter in {self.adapter} is missing, or has lost files."
            provenance.check_files(adapter)
        except UserError as error:
            return str(error).partition(" Restore it")[0]
        return None

    def begin(self, run: Identity, left_out: list[dict[str, Any]], codes: Codes | None) -> Info:
        """Called once the job is sure to start, so that a mistake in a restart moves no earlier run."""
        with atomic.writing(self.path):
            if not self.info:
                self._clear()
            elif self.info.finished and run.steps > self.info.steps:
                self.info.ends[self.info.steps] = self._keep_a_copy().relative_to(self.path).as_posix()
        first: dict[str, Any] = {"id": uuid4().hex[:12], "started": run.started, "text_window": run.text_window}
        first |= {"inherits": True, "plain_experts": False}
        now: dict[str, Any] = {"model": run.model, "revision": run.revision, "contents": run.contents}
        now |= {"settings": run.settings, "format": FORMAT, "steps": run.steps, "finished": False}
        now |= {"codes": codes.fingerprint if codes else None, "working_folder": str(Path.cwd())}
        self.info = Info(**dict(self.info or first) | now)
        self.mark(finished=False)
        if codes and not (self.path / CALIBRATED).exists():
            share_codes(codes.folder, self.path)
        config = run.config.model_dump(mode="json") | {"revision": run.revision}
        atomic.write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        if left_out:
            atomic.write_text(self.path / "left_out.jsonl", "".join(json.dumps(row) + "\n" for row in left_out))
        return self.info

    def mark(self, finished: Ending) -> None:
        assert self.info
        self.info.finished = finished
        atomic.write_text(self.path / "run.json", self.info.model_dump_json(indent=2))

    def make_way_for_adapter(self) -> None:
        """An earlier sitting's is deleted only if no one has touched it. A finished one has been copied already."""
        if self.adapter.exists() and not is_as_written(self.adapter):
            say(f"The adapter that was there is now in {self._move_aside(['adapter'])}.")
        atomic.remove(self.adapter)

    def _clear(self) -> None:
        if self._has_begun() or any((self.path / name).exists() for name in RESULTS):
            say(f"The earlier run is now in {self._move_aside([*RESULTS, *RECORDS])}.")
        for name in RECORDS:  # of a run that never took a step
            atomic.remove(self.path / name)

    def _move_aside(self, names: list[str]) -> Path:
        folder = atomic.next_number(self.path / "earlier")
        folder.mkdir(parents=True)
        for name in (name for name in names if (self.path / name).exists()):
            (self.path / name).rename(folder / name)
        return folder

    def _keep_a_copy(self) -> Path:
        folder = atomic.next_number(self.path / "earlier")
        with atomic.staged(folder) as stage:
            stage.mkdir()
            for path in (self.path / name for name in ("adapter", *RECORDS) if (self.path / name).exists()):
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, stage / path.name)
        if (self.path / CALIBRATED).exists():
            share_codes(self.path / CALIBRATED, folder)
        say(f"The run as it was finished is kept in {folder}.")
        return folder
