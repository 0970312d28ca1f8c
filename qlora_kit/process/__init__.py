"""All that the kit changes about its process. No other module sets a variable, an allocator or a logger.

`prepare` runs when the package is imported, before any of its modules, and `working` is around each verb.
"""

import gc
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from qlora_kit.console import say
from qlora_kit.process.imports import HidingFinder
from qlora_kit.process.threads import sleep_if_busy

# A CPU's bfloat16 products keep a compiled kernel for each shape that they meet, in two caches of 1,024 entries.
# Packs never stop bringing new shapes, so the caches are cut to what one pass needs. Both are sized at first use.
KERNELS_KEPT, KERNEL_BYTES = 192, 600_000


def prepare() -> None:
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_KEPT))
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(KERNELS_KEPT))
    # Packs differ in size, and with fixed segments their blocks fragment a GPU's memory until a pass that should fit
    # doesn't. WSL's drivers fail on expandable ones.
    if "microsoft" not in platform.release().lower() and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "IProgress not found")  # in a notebook, as the libraries import their bars
    sys.meta_path.insert(0, HidingFinder())


@contextmanager
def _libraries_started() -> Iterator[None]:
    """They make a million objects that never die. Searching those for garbage would take a third of the start-up."""
    if "torch" in sys.modules or not gc.isenabled():  # the user may have tensors, which must stay collectable
        yield
        return
    if sys.stderr.isatty():
        say("Starting PyTorch.")
    sleep_if_busy()
    gc.disable()
    try:
        import_module("transformers.modeling_utils")
        import_module("transformers.masking_utils")
        gc.freeze()
    finally:
        gc.enable()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def working() -> Iterator[None]:
    """The heap keeps freed memory, and transformers is quiet.

    Its load reports and bars speak of steps that the user didn't take. What matters in them is raised.
    """
    with _libraries_started(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        from transformers.utils import logging as their_logging

        from qlora_kit.process.heap import reusing_memory

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        verbosity = their_logging.get_verbosity()
        their_logging.set_verbosity_error()
        hook = their_logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        try:
            with reusing_memory():
                yield
        finally:
            their_logging.set_verbosity(verbosity)
            their_logging.set_tqdm_hook(hook)
