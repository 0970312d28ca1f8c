"""Files and folders that appear whole or not at all, even if the process is killed or the power fails."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    holder = path.with_name(f"{PARTIAL}{uuid4().hex[:8]}-{path.name}")
    stage = holder / path.name
    with writing(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        sweep(path.parent)
        holder.mkdir()
        stack.enter_context(_locked(holder))
        stack.callback(shutil.rmtree, holder)
        yield stage
        for written in [*stage.rglob("*"), stage]:
            if written.is_file():
                written.chmod(holder.stat().st_mode & 0o666)  # as the umask has it; safetensors writes owner-only
            _flush(written)
        os.replace(stage, path)
        _flush(path.parent)


def start_flushing(path: Path) -> None:
    """A large file then goes to the disk while the next is made, and `staged` has less to wait for."""
    if sys.platform == "linux":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sweep(folder: Path) -> None:
    """Remove what killed processes were building there. A living one holds the lock on its own."""
    for path in folder.glob(PARTIAL + "[0-9a-f]" * 8 + "*"):
        with suppress(OSError), _locked(path) as is_ours:
            if is_ours and path.is_dir():
                shutil.rmtree(path)
            elif is_ours:
                path.unlink()


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except OSError:  # another process has it, or the file system has no locks
            is_locked = False
        yield is_locked
    finally:
        os.close(descriptor)


def next_number(parent: Path) -> Path:
    """The name for a new one of its numbered folders."""
    return parent / str(1 + max((int(path.name) for path in parent.glob("*") if path.name.isdecimal()), default=0))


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
