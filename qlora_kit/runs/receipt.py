"""What lets `train` say at once that a run is finished, without starting PyTorch to find out.

A finished run leaves a receipt in the cache: its config, and the state of every file that the command read or wrote.
It only saves time. If anything differs, or there is none, the command checks the run in full.
"""

import glob
import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from qlora_kit import atomic
from qlora_kit.checksums import checksum
from qlora_kit.config import Config
from qlora_kit.errors import UserError
from qlora_kit.hub import in_cache


class Receipt:
    def __init__(self, config: Config):
        """Made before the inputs are read, so that one that is changed during the run voids it."""
        self.run = Path(config.output_dir)
        self.path = in_cache(f"finished/{xxhash.xxh3_128_hexdigest(os.fsencode(self.run.resolve()))}.json")
        self.inputs = _state_of_inputs(config)

    def notice(self) -> str | None:
        """What to tell the user, if the run is finished and all is as it was left."""
        with suppress(OSError, ValueError):
            stamp, notice = json.loads(self.path.read_bytes())
            if self.inputs and stamp == self._stamp():
                return str(notice)
        return None

    def write(self, notice: str) -> None:
        if not self.inputs:  # it could never be used
            return
        with suppress(OSError, UserError):  # the cache may be full, or read-only
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            atomic.write_text(self.path, json.dumps([self._stamp(), notice]))

    def _stamp(self) -> str:
        """The adapter goes by its content, since a disk can lose that without changing a date."""
        records = [self.run / name for name in ("run.json", "metrics.jsonl", "checkpoints")]
        adapter = {file.name: checksum(file) for file in sorted((self.run / "adapter").iterdir()) if file.is_file()}
        return xxhash.xxh3_128_hexdigest(repr([self.inputs, _states(records), adapter]).encode())


def _state_of_inputs(config: Config) -> str | None:
    """None if only reading them can tell: for a hub's data or adapter, rows in memory, or other processes' files."""
    data = config.data
    sources = [*data.train, *(data.eval if isinstance(data.eval, list) else ())]
    names = [source.path for source in sources] + ([config.lora.init_from] if config.lora.init_from else [])
    found = [_matches(name) for name in names]
    if not all(found) or "WORLD_SIZE" in os.environ:
        return None
    found += [_matches(config.model), _matches(data.chat_template)]  # a run stays with its commit of a hub model
    settings = config.model_dump_json(exclude_unset=True)
    return repr([settings, os.getcwd(), [_states(paths) for paths in found]])


def _matches(name: str) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if os.path.exists(path) else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]


def _states(paths: list[Path]) -> list[tuple[str, int, int]]:
    """A file's ctime changes with every write, and no copying tool can set it back."""
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
