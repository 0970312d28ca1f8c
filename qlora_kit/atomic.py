"""Files and folders that appear whole or not at all, even if the process is killed or the power fails."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError

from qlora_kit.errors import UserError

PARTIAL = ".partial-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Can't write {path}: {reason}. All that was saved before is intact.") from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to build a file or folder, which then takes the name `path`. A folder there must be empty."""
    stage = path.with_name(f"{PARTIAL}{uuid4().hex[:8]}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield stage
            for written in [*stage.rglob("*"), stage]:
                _flush(written)
            os.replace(stage, path)
            _flush(path.parent)
    finally:
        remove(stage)


def write_text(path: Path, text: str) -> None:
    with staged(path) as stage:
        stage.write_text(text, "utf-8")


def remove(path: Path) -> None:
    """A folder loses its name first, so that half of it is never left looking whole."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(PARTIAL + uuid4().hex[:8])))
    elif path.exists():
        path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
