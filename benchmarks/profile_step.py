"""Where a training step's time goes, by operator: `python benchmarks/profile_step.py CONFIG [key=value ...]`."""

import sys
import tempfile
import time
from typing import Any

from torch.profiler import profile

import qlora_kit
from qlora_kit.training.loop import Loop

SHOWN = 25
take_step = Loop._take_step


def profiled(loop: Loop, *arguments: Any) -> Any:
    """The step is taken three times: to warm up, to be timed, and under the profiler."""
    backend = loop.engine.backend
    for _ in range(2):
        start = time.perf_counter()
        take_step(loop, *arguments)
    print(f"A step takes {time.perf_counter() - start:.3f} s.")
    with profile() as profiler:
        figures = take_step(loop, *arguments)
    own = "self_device_time_total" if backend.is_asynchronous else "self_cpu_time_total"
    events = [e for e in profiler.key_averages() if (e.device_type.name == "CUDA") == backend.is_asynchronous]
    total = sum(getattr(event, own) for event in events)
    for event in sorted(events, key=lambda event: -getattr(event, own))[:SHOWN]:
        print(f"{getattr(event, own) / total:6.1%}{event.count:7}  {event.key[:100]}")
    return figures


if __name__ == "__main__":
    Loop._take_step = profiled
    with tempfile.TemporaryDirectory() as folder:
        qlora_kit.train(*sys.argv[1:], f"output_dir={folder}", "train.max_steps=1", "train.samples=0", "data.eval=null")
