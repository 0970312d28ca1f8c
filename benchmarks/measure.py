"""Time and peak memory of a function, run in a fresh process so that nothing else counts."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple


class Measured(NamedTuple):
    seconds: float  # of the whole process, imports included
    peak_gib: float
    result: Any


def _call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    result = function(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, result


def measure(function: Callable[..., Any], *arguments: Any) -> Measured:
    start = time.monotonic()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, result = pool.submit(_call, function, *arguments).result()
        return Measured(time.monotonic() - start, peak, result)
