"""The device, its number format and its memory."""

import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from accelerate import PartialState
from bitsandbytes.functional import has_avx512bf16
from torch.nn.attention import SDPBackend, sdpa_kernel

from qlora_kit.model.container import room_in_container
from qlora_kit.model.heap import trim_heap

# One process waits while another downloads, prepares data or hashes weights. NCCL would allow ten minutes. A launcher
# still ends them all as soon as one fails.
LONGEST_WAIT = timedelta(days=1)
# PyTorch's allocators raise OutOfMemoryError. CUDA and its libraries, which allocate for themselves, say one of these.
OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
# Their activations outgrow float16.
NEED_RANGE = ("gemma", "recurrent_gemma", "vaultgemma")


def processes() -> PartialState:
    """This process's device (CUDA, else CPU) and its place among the others, if a launcher started several."""
    return PartialState(cpu=not torch.cuda.is_available(), timeout=LONGEST_WAIT)


def capability(device: torch.device) -> tuple[int, int]:
    """Of a GPU. One that is only planned for is taken to be recent."""
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (8, 0)


def compute_dtype(setting: str, device: torch.device, model_type: str) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        if capability(device) >= (8, 0):
            return torch.bfloat16
        return torch.float32 if model_type.startswith(NEED_RANGE) else torch.float16
    return torch.bfloat16 if has_avx512bf16() else torch.float32  # emulated bfloat16 is ten times slower


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def used_memory(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(_index(device)))
        return min(free + torch.cuda.memory_reserved(device), allowed) - used_memory(device)
    return min([psutil.virtual_memory().available, *room_in_container()])


@contextmanager
def allocator_held_to(limit: int, device: torch.device) -> Iterator[None]:
    """Left alone, the GPU's allocator keeps freed blocks until the card is full. At its limit it hands them back."""
    if device.type != "cuda":
        yield
        return
    index = _index(device)
    before, total = torch.cuda.get_per_process_memory_fraction(index), torch.cuda.mem_get_info(index)[1]
    torch.cuda.set_per_process_memory_fraction(min(before, limit / total), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def _index(gpu: torch.device) -> int:
    return torch.cuda.current_device() if gpu.index is None else gpu.index


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For transformers' own attention. cuDNN, which new cards prefer, builds a plan for every new shape."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def to_device(array: object, device: torch.device) -> torch.Tensor:
    """Without waiting for the device: a copy from pageable memory would first let its queue run dry."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
