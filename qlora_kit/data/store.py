"""Tokenized rows on disk: written once in batches, then memory-mapped, so that the data is never held in memory."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
import transformers
import xxhash

from qlora_kit import atomic
from qlora_kit.checksums import checksum
from qlora_kit.console import say
from qlora_kit.data.preparation import SCHEMA, Preparation, Reading
from qlora_kit.data.reading.sources import Part
from qlora_kit.errors import UserError
from qlora_kit.hub import in_cache
from qlora_kit.packing import Example


class Store:
    def __init__(self, part: Part, reading: Reading):
        sources = [path for path in sorted(Path(__file__).parent.rglob("*")) if path.suffix in (".py", ".jinja")]
        settings = {**vars(reading), "chat": reading.chat.fingerprint}
        key = repr((part.fingerprint, settings, transformers.__version__, tokenizers.__version__))
        digest = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sources)) + key.encode())
        path = in_cache(f"{digest}.arrow")
        atomic.sweep(path.parent)
        if not _is_whole(path):
            if path.exists():
                say(f"The cache of {part.name} is damaged, and is made again.")
            _write(path, part, reading)
        self.name = part.name
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        notes = json.loads(path.with_suffix(".json").read_bytes())
        self.is_used: dict[str, bool] = notes["columns"]
        self.needs_repairs: bool = notes["needs_repairs"]
        self.rejected: int = notes["rejected"]
        self.systems: list[str] = notes["systems"]
        self.toolsets: list[str] = notes["toolsets"]

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    def example(self, record: int, max_length: int) -> Example:
        ids, learned = (self.table[name][record].values.to_numpy()[:max_length] for name in ("ids", "learned"))
        return Example(ids, learned.view(bool), is_preferred=not self.table["is_bad"][record].as_py())


def _checksum(path: Path, notes: dict[str, object]) -> str:
    return checksum(path) + xxhash.xxh3_128_hexdigest(json.dumps(notes).encode())


def _is_whole(path: Path) -> bool:
    try:
        notes = json.loads(path.with_suffix(".json").read_bytes())
        return bool(notes.pop("checksum") == _checksum(path, notes))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _write(path: Path, part: Part, reading: Reading) -> None:
    preparation = Preparation(part, reading)
    with atomic.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with atomic.staged(path) as stage:
        with pa.ipc.new_file(str(stage), SCHEMA) as writer:
            for batch in preparation.batches():
                writer.write_batch(batch)
        if part.has_changed():
            raise UserError(f"{part.name} changed while it was being read. Run the command again once it is saved.")
        notes = preparation.notes()
        atomic.write_text(path.with_suffix(".json"), json.dumps(notes | {"checksum": _checksum(stage, notes)}))
