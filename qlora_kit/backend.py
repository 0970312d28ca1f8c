"""All that differs between a CPU and a GPU: number formats, memory, sizes of work, and which kernels exist."""

import gc
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import psutil
import torch
from torch import Tensor

from qlora_kit.console import counted
from qlora_kit.process import KERNEL_BYTES, KERNELS_KEPT
from qlora_kit.process.container import room_in_container
from qlora_kit.process.heap import heap_held_to, trim_heap

MiB = 2**20
# PyTorch's allocators raise OutOfMemoryError. CUDA and its libraries, which allocate for themselves, say one of these.
OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
OUTGROW_FLOAT16 = ("gemma", "recurrent_gemma", "vaultgemma")  # how their model types start


class Backend(ABC):
    # Sizes of work, in rows of a pack
    tile_rows: int  # of attention that no fused kernel serves
    slice_rows: int  # of an MLP that runs in slices
    overhead_rows: int  # what a pass costs however small: decompression and launches
    ample_rows: int  # past which a larger pack gains nothing, unless a long prefix is shared
    answers_together: int  # in generation, past which a larger batch gains little
    expert_padding: float  # the share of a batch of experts' rows that may be padding, to save starting another
    shapes_in_octave: int  # how many sizes such a batch may have, between one size and its double
    sample_rows_for_a_column: float  # of the widest layer, that calibration can afford
    # And in elements
    head_logits: int  # in a chunk of the head: enough that its product is not bound by reading the weights
    lean_head_logits: int
    block_elements: int  # of the values in the chunks of a recurrence that are computed together
    expert_elements: int  # of the experts' weights that are decompressed at a time
    cache_elements: int | None  # that elementwise steps take at a time, where a cache rewards that

    # Allocators hold more than is live, since freed blocks don't fit all later requests.
    least_slack: float
    wanted_slack: float  # given room

    has_own_memory: bool  # so the host can take what must wait, and processes don't share it
    has_fused_norm: bool
    is_asynchronous: bool  # so launches cost time, and compiled kernels and graphs can repay making them
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    is_present: bool = True  # a GPU can be planned for without being here

    def __init__(self, device: torch.device):
        self.device = device

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def default_dtype(self, model_type: str) -> torch.dtype: ...

    @abstractmethod
    def used_memory(self) -> int: ...

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def peak_memory(self) -> int: ...

    @abstractmethod
    def library_memory(self, dtype: torch.dtype) -> int:
        """What the libraries take once they compute."""

    @abstractmethod
    def held_to(self, limit: int, planned: Callable[[], float]) -> AbstractContextManager[None]:
        """Keeps the allocator from hoarding freed memory. `planned` gives what the work so far should have taken."""

    @abstractmethod
    def upload(self, array: object) -> Tensor:
        """Without waiting for the device."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def own_random_state(self) -> AbstractContextManager[None]:
        """Whatever is drawn or seeded inside leaves the user's random state as it was."""

    def batched_product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b)

    def product_of_few_rows(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """x W' + b, in generation."""
        return torch.nn.functional.linear(x, weight, bias)

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of a model's keys and values, so that `float_product` can read them."""
        return torch.float32

    def float_product(self, a: Tensor, b: Tensor) -> Tensor:
        return self.batched_product(a, b)

    def reading_factors_as(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        """Lets float32 products read their factors in a model's narrower format, as flash attention does."""
        return nullcontext()


class Cpu(Backend):
    tile_rows, slice_rows, overhead_rows, ample_rows = 144, 512, 140, 2048
    expert_padding, shapes_in_octave = 0.2, 4
    answers_together, sample_rows_for_a_column = 96, 1
    head_logits, lean_head_logits, cache_elements = 2**25, 2**22, 2**20
    block_elements, expert_elements = 2**18, 2**20
    least_slack, wanted_slack = 1.16, 1.23  # memory that is handed back must be faulted in again
    has_own_memory = has_fused_norm = is_asynchronous = False

    def describe(self) -> str:
        return f"CPU, {counted(torch.get_num_threads(), 'thread')}"

    def default_dtype(self, model_type: str) -> torch.dtype:
        is_native = torch.cpu.get_capabilities().get("avx512_bf16")  # emulated, it is ten times slower
        return torch.bfloat16 if is_native else torch.float32

    def used_memory(self) -> int:
        return psutil.Process().memory_info().rss

    def free_memory(self) -> int:
        return min([psutil.virtual_memory().available, *room_in_container()])

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def library_memory(self, dtype: torch.dtype) -> int:
        """Code that is paged in, the BLAS's buffers, and kernels that are compiled for each shape."""
        return 200 * MiB + (KERNELS_KEPT * KERNEL_BYTES if dtype == torch.bfloat16 else 0)

    def held_to(self, limit: int, planned: Callable[[], float]) -> AbstractContextManager[None]:
        """Nothing fails at the limit, so the heap is trimmed short of it."""
        return heap_held_to(lambda: min(planned(), limit - 100 * MiB))

    def upload(self, array: object) -> Tensor:
        return torch.as_tensor(array)

    def synchronize(self) -> None:
        """A CPU has no queue."""

    def own_random_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[])

    def batched_product(self, a: Tensor, b: Tensor) -> Tensor:
        """MKL gives each thread whole matrices, which leaves some idle if they don't divide evenly."""
        is_mkl = torch.backends.mkldnn.matmul.fp32_precision != "bf16"
        is_large = a[0].numel() * b.shape[2] >= 2**23
        if not (is_mkl and is_large and len(a) % torch.get_num_threads()):
            return torch.bmm(a, b)
        result = a.new_empty(*a.shape[:2], b.shape[2])
        for left, right, out in zip(a, b, result, strict=True):
            torch.mm(left, right, out=out)
        return result

    def product_of_few_rows(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With a weight that outgrows the cache, MKL is up to three times as fast if that is the first factor."""
        if weight.dtype != torch.float32 or weight.numel() < 2**22:
            return super().product_of_few_rows(x, weight, bias)
        y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)

    @contextmanager
    def reading_factors_as(self, dtype: torch.dtype) -> Iterator[None]:
        """That moves the products from MKL to oneDNN, which is over twice as fast on AMD."""
        setting = torch.backends.mkldnn.matmul
        before = setting.fp32_precision
        if dtype == torch.bfloat16:
            setting.fp32_precision = "bf16"
        try:
            yield
        finally:
            setting.fp32_precision = before


class Cuda(Backend):
    tile_rows, slice_rows, overhead_rows, ample_rows = 512, 2048, 1500, 16384
    expert_padding, shapes_in_octave = 0.2, 64
    answers_together, sample_rows_for_a_column = 512, 2
    head_logits, lean_head_logits, cache_elements = 2**27, 2**25, None
    block_elements, expert_elements = 2**21, 2**26
    least_slack = wanted_slack = 1.08
    has_own_memory = has_fused_norm = is_asynchronous = True
    capability: tuple[int, int]

    def __init__(self, device: torch.device):
        self.is_present = torch.cuda.is_available()
        self.capability = (8, 0)  # one that is only planned for is taken to be recent
        if self.is_present:
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self.capability = torch.cuda.get_device_capability(device)
        super().__init__(device)

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def default_dtype(self, model_type: str) -> torch.dtype:
        if self.capability >= (8, 0):
            return torch.bfloat16
        return torch.float32 if model_type.startswith(OUTGROW_FLOAT16) else torch.float16

    def used_memory(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.is_present else 0

    def free_memory(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(free + torch.cuda.memory_reserved(self.device), allowed) - self.used_memory()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def library_memory(self, dtype: torch.dtype) -> int:
        """cuBLAS's workspaces."""
        return 200 * MiB

    @contextmanager
    def held_to(self, limit: int, planned: Callable[[], float]) -> Iterator[None]:
        """Left alone, the allocator keeps freed blocks until the card is full. At its limit it hands them back."""
        before, total = torch.cuda.get_per_process_memory_fraction(self.device), torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(before, limit / total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def upload(self, array: object) -> Tensor:
        """A copy from pageable memory would first let the device's queue run dry."""
        return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def own_random_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[self.device])

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def float_product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b, torch.float32)


@cache
def backend_of(device: torch.device | str) -> Backend:
    device = torch.device(device)
    return Cuda(device) if device.type == "cuda" else Cpu(device)


def has_gpu() -> bool:
    return torch.cuda.is_available()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY)
