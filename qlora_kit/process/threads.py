"""How PyTorch's threads wait for each other.

Spinning makes a quiet CPU's step a fifth faster than sleeping does. But if one thread has to share its core, the others
spin until it gets its turn, and a step takes several times as long. OpenMP reads the choice once, as PyTorch starts.
"""

import os

import psutil

SAMPLE_SECONDS = 0.1


def sleep_if_busy() -> None:
    idle_cores = sum(1 - percent / 100 for percent in psutil.cpu_percent(SAMPLE_SECONDS, percpu=True))
    threads = psutil.cpu_count(logical=False) or 1
    if idle_cores < threads - 0.5:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
