"""A container's memory limit, which the machine's own figures know nothing of."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Hierarchy(NamedTuple):
    controller: str  # its name in /proc/self/cgroup
    folder: str
    limit: str
    usage: str
    cache: tuple[str, str]  # in memory.stat: files' pages, which count as used but give way


HIERARCHIES = (
    Hierarchy("", "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    Hierarchy(
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def room_in_container() -> Iterator[int]:
    """The bytes left in each control group that holds this process and has a limit."""
    membership = ROOT / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {controller: Path(path.lstrip("/")) for _, controller, path in (line.split(":", 2) for line in lines)}
    for hierarchy in HIERARCHIES:
        own = groups.get(hierarchy.controller, Path())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # a group that is not mounted here, or whose limit reads "max"
                yield _room(ROOT / hierarchy.folder / group, hierarchy)


def _room(folder: Path, hierarchy: Hierarchy) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (hierarchy.limit, hierarchy.usage))
    figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return limit - usage + sum(int(figures.get(name, 0)) for name in hierarchy.cache)
