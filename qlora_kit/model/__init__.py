"""Stored weights, adapters, and the paths from a Pack to the log-probabilities of its wanted tokens."""

import logging
import sys

# On CPUs with AVX512-BF16, importing bitsandbytes fetches an inference kernel from the hub and runs its code. We
# never call that kernel, so the package that would fetch it is hidden for the length of the import.
if "kernels" not in sys.modules:
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
