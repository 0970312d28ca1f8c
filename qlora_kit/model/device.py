"""The device, its number format and its memory."""

import gc
import resource
import sys

import psutil
import torch
from accelerate import PartialState
from bitsandbytes.functional import has_avx512bf16

from qlora_kit.model.heap import trim_heap


def processes() -> PartialState:
    """This process's device (CUDA, else CPU) and its place among the others, if a launcher started several."""
    return PartialState(cpu=not torch.cuda.is_available())


def compute_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        is_old = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.float16 if is_old else torch.bfloat16
    return torch.bfloat16 if has_avx512bf16() else torch.float32  # emulated bfloat16 is ten times slower


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def used_memory(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used_memory(device)
    return psutil.virtual_memory().available


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def to_device(array: object, device: torch.device) -> torch.Tensor:
    """Without waiting for the device: a copy from pageable memory would first let its queue run dry."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
