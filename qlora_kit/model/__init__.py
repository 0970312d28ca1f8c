"""Stored weights, adapters, and the paths from a Pack to the log-probabilities of its wanted tokens."""

import logging
import os
import platform
import sys

# A CPU's bfloat16 products keep a compiled kernel for each shape that they meet, in two caches of 1,024 entries.
# Packs never stop bringing new shapes, so the caches are cut to what one pass needs. Both are sized at first use.
KERNELS_KEPT, KERNEL_BYTES = 128, 600_000
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_KEPT))
os.environ.setdefault("LRU_CACHE_CAPACITY", str(KERNELS_KEPT))

# Packs differ in size, and with fixed segments their blocks fragment a GPU's memory until a pass that should fit
# doesn't. WSL's drivers fail on expandable ones.
if "microsoft" not in platform.release().lower() and "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

# On CPUs with AVX512-BF16, importing bitsandbytes fetches an inference kernel from the hub and runs its code. We
# never call that kernel, so the package that would fetch it is hidden for the length of the import.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]
try:
    import bitsandbytes  # noqa: F401
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels
