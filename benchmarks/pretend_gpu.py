"""A GPU that computes nothing. Its memory is only addresses, its kernels never run, and whatever is read back is zero.

All of CUDA code that runs on the host is real: argument checks, the choice of kernels, the caching allocator, streams,
graph capture and Triton's compiler. The methods here are named after the calls of NVIDIA's libraries that they answer.
"""

import ctypes
import mmap
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cuda.bindings import driver, runtime

import pretend_library
from pretend_library import Method, as_int, write, write_word

KiB, MiB = 2**10, 2**20
Error, Attribute = runtime.cudaError_t, driver.CUdevice_attribute
DEVICE_ADDRESSES = range(2**56, 2**60)  # no host address is this high, so reading one from the host crashes
CONTEXT_BYTES = 500 * MiB  # a guess at what the driver and the loaded kernels take
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory: int
    shared_memory: int  # the most that one block of threads can ask for
    processors: int
    threads: int  # on each processor
    cache: int


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 15360 * MiB, 64 * KiB, 40, 1024, 4 * MiB),
    "3090": Card("GeForce RTX 3090", (8, 6), 24576 * MiB, 99 * KiB, 82, 1536, 6 * MiB),
    "4090": Card("GeForce RTX 4090", (8, 9), 24564 * MiB, 99 * KiB, 128, 1536, 72 * MiB),
    "H100": Card("H100 80GB", (9, 0), 81559 * MiB, 227 * KiB, 132, 2048, 50 * MiB),
    "5090": Card("GeForce RTX 5090", (12, 0), 32607 * MiB, 99 * KiB, 170, 1536, 96 * MiB),
}


class PretendGpu:
    def __init__(self, card: Card, folder: Path):
        """Make it before torch is imported. `folder` takes the stand-in library."""
        self.card = card
        self.launches = 0  # a graph's replay is one
        self.on_wait: Callable[[], None] = lambda: None
        self.flags_are_true = False  # a lone byte reads as 1, for a loop that goes on until the device says so
        self.faults: list[str] = []
        self.blocks: dict[int, int] = {}  # address or handle -> bytes
        self.peak_bytes = 0
        self._next_address = DEVICE_ADDRESSES.start
        self._handles = count(2**12, 16)
        self._pinned: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._messages = {int(error): ctypes.create_string_buffer(error.name.encode()) for error in Error}
        self._messages[Error.cudaErrorMemoryAllocation].value = b"out of memory"
        self._launch_settings = (0, 0, 0, 0)
        self._blas_stream = self._launches_done = 0
        self._capture_stream: int | None = None
        self._capture_id = 0
        self._capture_is_spoiled = False
        self._captured_events: set[int] = set()
        self._library = pretend_library.install(self._method, folder)

    def _method(self, name: str) -> Method | None:
        name = re.sub(r"^__|_v\d$", "", name)
        if hasattr(self, name):
            return getattr(self, name)
        if re.fullmatch(r"cublas([SDH]?[gG]em[mv].*|LtMatmul|[SD]dot|DotEx|Strsm)", name):
            return self._product
        creating = r"cu(da|blas|solver).*Create(With\w+|Params)?"
        if re.fullmatch(rf"{creating}|cudaGraphInstantiate\w*|cuModule(Load\w*|GetFunction)", name):
            return self._new_handle
        return None

    def _new_handle(self, result: int) -> None:
        write_word(result, next(self._handles))

    cuCtxGetCurrent = cuDevicePrimaryCtxRetain = cudaGetKernel = _new_handle

    # The card

    def cudaGetDeviceCount(self, result: int) -> None:
        write(result, 1)

    def cudaGetDevice(self, result: int) -> None:
        write(result, 0)

    cuDeviceGetCount = nvmlDeviceGetCount = cudaGetDeviceCount
    cuDeviceGet = cuCtxGetDevice = cudaGetDevice

    def cudaDriverGetVersion(self, result: int) -> None:
        write(result, driver.CUDA_VERSION)

    cudaRuntimeGetVersion = cuDriverGetVersion = cudaDriverGetVersion

    def cuDevicePrimaryCtxGetState(self, device: int, flags: int, is_active: int) -> None:
        write(is_active, 1)

    def cudaGetDeviceProperties(self, result: int) -> None:
        card, properties = self.card, runtime.cudaDeviceProp(_ptr=result)
        properties.name = f"pretend {card.name}".encode().ljust(256, b"\0")
        properties.major, properties.minor = card.capability
        properties.totalGlobalMem, properties.l2CacheSize = card.memory, card.cache
        properties.multiProcessorCount, properties.maxThreadsPerMultiProcessor = card.processors, card.threads
        properties.sharedMemPerBlock, properties.sharedMemPerBlockOptin = 48 * KiB, card.shared_memory
        properties.sharedMemPerMultiprocessor = card.shared_memory + KiB
        properties.regsPerBlock = properties.regsPerMultiprocessor = 64 * KiB
        properties.warpSize, properties.maxThreadsPerBlock, properties.maxBlocksPerMultiProcessor = 32, 1024, 16
        properties.maxThreadsDim, properties.maxGridSize = [1024, 1024, 64], list(GRID_LIMITS)

    def cuDeviceGetAttribute(self, result: int, attribute: int) -> None:
        card = self.card
        values = {
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: card.capability[0],
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: card.capability[1],
            Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: card.processors,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: card.threads,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: 48 * KiB,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: card.shared_memory,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: card.shared_memory + KiB,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: 64 * KiB,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: 1024,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: GRID_LIMITS[0],
            Attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE: 32,
            Attribute.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: 1,
        }
        write(result, values.get(as_int(attribute), 0))

    cudaDeviceGetAttribute = cuDeviceGetAttribute  # the two APIs number their attributes alike

    def cudaDeviceGetStreamPriorityRange(self, least: int, greatest: int) -> None:
        write(least, 0)
        write(greatest, -5)

    def cudaGetErrorString(self, error: int) -> int:
        return ctypes.addressof(self._messages[as_int(error)])

    cudaGetErrorName = cudaGetErrorString

    def cudaGetDriverEntryPointByVersion(self, name: int, result: int, version: int, flags: int, status: int) -> None:
        function = getattr(self._library, ctypes.string_at(name).decode(), None)
        write_word(result, ctypes.cast(function, ctypes.c_void_p).value or 0)
        write(status, function is None)

    # Memory

    @property
    def free_bytes(self) -> int:
        return self.card.memory - CONTEXT_BYTES - sum(self.blocks.values())

    def cudaMemGetInfo(self, free: int, total: int) -> None:
        write_word(free, self.free_bytes)
        write_word(total, self.card.memory)

    def cuMemAddressReserve(self, result: int, size: int) -> None:
        write_word(result, self._next_address)
        self._next_address += size + -size % (2 * MiB)

    def cudaMalloc(self, result: int, size: int) -> int | None:
        if size > self.free_bytes:
            return Error.cudaErrorMemoryAllocation
        self.blocks[self._next_address] = size
        self.peak_bytes = max(self.peak_bytes, sum(self.blocks.values()))
        return self.cuMemAddressReserve(result, size)

    def cudaFree(self, address: int) -> None:
        self.blocks.pop(address, None)

    def nvmlDeviceGetComputeRunningProcesses(self, device: int, result: int) -> None:
        write(result, 0)

    cuMemCreate, cuMemRelease = cudaMalloc, cudaFree  # for the allocator's expandable segments

    def cuMemGetAllocationGranularity(self, result: int) -> None:
        write_word(result, 2 * MiB)

    def cudaHostAlloc(self, result: int, size: int) -> None:
        buffer = (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size))  # untouched pages take no memory
        self._pinned[ctypes.addressof(buffer)] = buffer
        write_word(result, ctypes.addressof(buffer))

    cudaMallocManaged = cudaHostAlloc

    def cudaFreeHost(self, address: int) -> None:
        self._pinned.pop(address, None)

    def _is_pinned(self, address: int) -> bool:
        return any(start <= address < start + len(buffer) for start, buffer in self._pinned.items())

    def cudaPointerGetAttributes(self, result: int, address: int) -> None:
        kinds = runtime.cudaMemoryType
        on_host = kinds.cudaMemoryTypeHost if self._is_pinned(address) else kinds.cudaMemoryTypeUnregistered
        write(result, kinds.cudaMemoryTypeDevice if address in DEVICE_ADDRESSES else on_host)
        write(result + 4, 0)

    def cuPointerGetAttribute(self, result: int, attribute: int, address: int) -> int | None:
        """Triton asks this of each tensor, to refuse those on the host."""
        if address not in DEVICE_ADDRESSES:
            return Error.cudaErrorInvalidValue
        return write_word(result, address)

    def cudaMemcpyAsync(self, target: int, source: int, size: int, direction: int, stream: int) -> int | None:
        if target not in DEVICE_ADDRESSES and size < 8 * MiB:  # a larger one would only take up the host's memory
            ctypes.memset(target, self.flags_are_true and size == 1, size)
        if any(address not in DEVICE_ADDRESSES and not self._is_pinned(address) for address in (target, source)):
            return self._wait()
        return self._launch(stream)

    def cudaMemsetAsync(self, target: int, value: int, size: int, stream: int) -> int | None:
        return self._launch(stream)

    # Kernels

    def cudaPushCallConfiguration(self, xy: int, z: int, block: int, block_z: int, shared: int, stream: int) -> None:
        self._launch_settings = (xy, z, shared, stream)

    def cudaPopCallConfiguration(self, grid: int, block: int, shared: int, stream: int) -> None:
        write_word(grid, self._launch_settings[0])
        write(grid + 8, as_int(self._launch_settings[1]))
        write_word(shared, self._launch_settings[2])
        write_word(stream, self._launch_settings[3])

    def cudaLaunchKernel(
        self, kernel: int, xy: int, z: int, block: int, block_z: int, arguments: int, shared: int, stream: int
    ) -> int | None:
        return self._launch(stream, (as_int(xy), xy >> 32, as_int(z)), shared)

    def cuLaunchKernel(
        self, kernel: int, x: int, y: int, z: int, block_x: int, block_y: int, block_z: int, shared: int, stream: int
    ) -> int | None:
        return self._launch(stream, (as_int(x), as_int(y), as_int(z)), as_int(shared))

    def cuLaunchKernelEx(self, pointer: int) -> int | None:
        launch = driver.CUlaunchConfig(_ptr=pointer)
        grid = (launch.gridDimX, launch.gridDimY, launch.gridDimZ)
        return self._launch(int(launch.hStream), grid, launch.sharedMemBytes)

    def cudaLaunchKernelExC(self, pointer: int) -> int | None:
        shared, stream = (ctypes.c_ulong * 2).from_address(pointer + 24)  # after the sizes of the grid and the block
        return self._launch(stream, tuple((ctypes.c_uint * 3).from_address(pointer)), shared)

    def cublasSetStream(self, handle: int, stream: int) -> None:
        self._blas_stream = stream

    def _product(self) -> int | None:
        return self._launch(self._blas_stream)

    def cublasLtMatmulAlgoGetHeuristic(
        self, handle: int, product: int, a: int, b: int, c: int, d: int, wishes: int, most: int, ways: int, found: int
    ) -> None:
        write(found, 1)

    def cusolverDnXpotrf_bufferSize(
        self, handle: int, how: int, half: int, n: int, kind: int, a: int, step: int, compute: int, gpu: int, host: int
    ) -> None:
        write_word(gpu, 0)
        write_word(host, 0)

    def cudaFuncGetAttributes(self, result: int) -> None:
        attributes, (major, minor) = runtime.cudaFuncAttributes(_ptr=result), self.card.capability
        version = 86 if (major, minor) == (8, 9) else 10 * major + minor  # torch ships no code of its own for 8.9
        attributes.binaryVersion = attributes.ptxVersion = version
        attributes.maxThreadsPerBlock, attributes.numRegs, attributes.sharedSizeBytes = 1024, 32, 0

    def cuFuncGetAttribute(self, result: int, attribute: int) -> None:
        kinds = driver.CUfunction_attribute
        values = {kinds.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: 1024, kinds.CU_FUNC_ATTRIBUTE_NUM_REGS: 32}
        write(result, values.get(as_int(attribute), 0))

    def cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(self, result: int) -> None:
        write(result, 2)

    def cudaEventElapsedTime(self, result: int) -> None:
        """Long, so that the compiler's tuning of a kernel ends after a few launches."""
        write(result, 20, ctypes.c_float)

    def _launch(self, stream: int, grid: tuple[int, ...] = (1, 1, 1), shared: int = 0) -> int | None:
        if shared > self.card.shared_memory:
            self.faults.append(f"a kernel needs {shared:,} bytes of shared memory")
            return Error.cudaErrorInvalidValue
        if not all(1 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            self.faults.append(f"a kernel has the grid {grid}")
            return Error.cudaErrorInvalidConfiguration
        if self._capture_stream is None:
            self.launches += 1
        elif stream != self._capture_stream:
            self.faults.append("a graph misses a kernel that was launched on another stream")
        return None

    # Waits, and the capture of graphs

    def _wait(self) -> int | None:
        if self._capture_stream is not None:
            self._capture_is_spoiled = True
            return Error.cudaErrorStreamCaptureUnsupported
        if self.launches > self._launches_done:  # or else there is nothing to wait for
            self._launches_done = self.launches
            self.on_wait()
        return None

    cudaDeviceSynchronize = cudaStreamSynchronize = cudaEventSynchronize = cudaMemcpy = _wait

    def cudaStreamBeginCapture(self, stream: int) -> None:
        self._capture_stream, self._capture_id, self._capture_is_spoiled = stream, next(self._handles), False

    def cudaStreamIsCapturing(self, stream: int, status: int) -> None:
        write(status, 1 + self._capture_is_spoiled if stream == self._capture_stream else 0)

    def cudaStreamGetCaptureInfo(self, stream: int, status: int, capture: int, graph: int) -> None:
        self.cudaStreamIsCapturing(stream, status)
        write_word(capture, self._capture_id)
        write_word(graph, self._capture_id)

    def cudaEventRecord(self, event: int, stream: int) -> None:
        if stream == self._capture_stream:
            self._captured_events.add(event)
        else:
            self._captured_events.discard(event)

    cudaEventRecordWithFlags = cudaEventRecord

    def cudaStreamWaitEvent(self, stream: int, event: int) -> int | None:
        """The default stream can't join a capture. Autograd asks it to, for a gradient node that was made on it."""
        if event in self._captured_events and not stream:
            self._capture_is_spoiled = True
            return Error.cudaErrorStreamCaptureImplicit
        return None

    def cudaStreamEndCapture(self, stream: int, graph: int) -> int | None:
        self._capture_stream = None
        self._captured_events.clear()
        if self._capture_is_spoiled:
            return Error.cudaErrorStreamCaptureInvalidated
        return write_word(graph, self._capture_id)

    def cudaGraphGetNodes(self, graph: int, nodes: int, result: int) -> None:
        write_word(result, 1)

    def cudaGraphLaunch(self, graph: int, stream: int) -> int | None:
        return self._launch(stream)
