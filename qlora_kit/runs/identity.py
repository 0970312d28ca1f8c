"""What makes a run the run that it is, as a command gives it and as run.json records it."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from qlora_kit.config import TEXT_WINDOW, Config
from qlora_kit.errors import UserError
from qlora_kit.runs.provenance import check_format

# Settings that may change between the sittings of one run. The data and the base are compared by content instead.
FREE = (
    *("model", "revision", "output_dir", "trust_remote_code", "tasks", "wandb.", "data.train", "data.eval"),
    *("train.memory_limit", "train.shard_base", "train.save_every", "train.samples", "train.epochs", "train.max_steps"),
    *("train.keep_checkpoints", "train.eval_tasks", "data.ignore"),
)

# What held for runs that were stored without them.
BEFORE_THEIR_KEYS = {"quantization.rounding": "nearest", "train.objective": "sft", "train.best_by": None}

Ending = Literal[False, "done", "early"]


class Info(BaseModel):
    """run.json. The defaults are what holds for a run of format 1."""

    format: int
    id: str
    started: datetime
    text_window: int | None = None  # the model's whole context
    inherits: bool = False  # the system prompt and quantization of lora.init_from
    plain_experts: bool = True  # neither quantized nor adapted
    codes: str | None = None  # the fingerprint of its calibrated base
    working_folder: str = ""  # where the config's relative paths start
    model: str
    revision: str | None
    contents: dict[str, str | None]
    settings: dict[str, Any]
    steps: int
    finished: Ending
    ends: dict[int, str] = {}  # where it is kept as it was at each length that it was finished at, and trained beyond

    @property
    def objective(self) -> str:
        return str((BEFORE_THEIR_KEYS | self.settings)["train.objective"])


def read_info(folder: Path) -> Info:
    try:
        values = json.loads((folder / "run.json").read_bytes())
        check_format(values, folder)
        return Info.model_validate(values)
    except ValidationError as error:
        reason = f"'{'.'.join(map(str, error.errors()[0]['loc']))}': {error.errors()[0]['msg']}"
    except (OSError, ValueError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise DamagedRun(f"{folder}/run.json is damaged, missing or another program's ({reason}).")


class DamagedRun(UserError):
    pass


@dataclass
class Identity:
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
        watched = {"tasks": self.config.tasks, "metric": self.config.metric} if self.config.train.best_by else {}
        return {key: value for key, value in flat.items() if not key.startswith(free)} | watched

    def differences(self, info: Info) -> list[str]:
        old, new = BEFORE_THEIR_KEYS | info.settings, self.settings
        found = [
            f"{key} was {old[key]!r}, and is now {new[key]!r}" for key in new if old.get(key, new[key]) != new[key]
        ]
        found = found or [
            f"the {what} changed" for what, mark in self.contents.items() if info.contents.get(what) != mark
        ]
        if self.steps < info.steps and self.steps not in info.ends:
            found.append(f"it was to take {info.steps:,} steps, and now {self.steps:,} (train.epochs, train.max_steps)")
        return found


@dataclass
class Kept:
    """What a run stays with from its first sitting on. The defaults are a new run's."""

    today: datetime | None = None
    commit: str | None = None  # of the base, even if the model's branch has moved since
    text_window: int | None = TEXT_WINDOW
    inherits: bool = True
    plain_experts: bool = False
    objective: str = "auto"
