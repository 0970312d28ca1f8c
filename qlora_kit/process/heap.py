"""Host memory under glibc, whose defaults suit large tensors badly.

By default it unmaps each freed tensor, and every step faults them all in again, which costs a fifth of a CPU step. Told
to keep them, it can't reuse an aligned block for a request of the same size, so the heap grows with holes. So we have
it keep them, and a thread hands the holes back whenever the process has grown more than it should.
"""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
LEEWAY, PERIOD = 2**26, 0.02  # bytes of growth since the last trim; seconds
_in_force = threading.Lock()
_ceilings: list[Callable[[], float]] = []


def trim_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    if not _GLIBC or not _in_force.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done,), daemon=True)
    try:
        _GLIBC.mallopt(_MMAP_MAX, 0)
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)
        watcher.start()
        yield
    finally:
        done.set()
        _GLIBC.mallopt(_MMAP_MAX, 65536)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)  # where glibc's own adjustment would have left these two
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**26)
        _in_force.release()
        trim_heap()


@contextmanager
def heap_held_to(ceiling: Callable[[], float]) -> Iterator[None]:
    """`ceiling` gives the resident bytes below which nothing is handed back."""
    _ceilings.append(ceiling)
    try:
        yield
    finally:
        _ceilings.remove(ceiling)


def _watch(done: threading.Event) -> None:
    process = psutil.Process()
    live = process.memory_info().rss
    while not done.wait(PERIOD):
        resident = process.memory_info().rss
        if resident > max([live + LEEWAY, *(ceiling() for ceiling in _ceilings)]):
            trim_heap()
            resident = live = process.memory_info().rss
        live = min(live, resident)
