"""Attention over a pack's forest, by the fastest kernel that is right for each layer on this device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qlora_kit.backend import Backend, backend_of
from qlora_kit.kernels.tiles import TiledAttention
from qlora_kit.kernels.trial import branching_pack, check_close, falling_back, outside_autograd, random_tensors
from qlora_kit.kernels.varlen import Flash, MemoryEfficient, Runs, VarlenAttention, VarlenKernel, run_arrays
from qlora_kit.kernels.weighing import Weighing
from qlora_kit.packing import Pack, Size

TRIAL_WINDOW = 9  # short, so that one key too many or too few shows


class Attention(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor: ...


class Heads(NamedTuple):
    """All of a layer's attention that a kernel's fitness depends on."""

    backend: Backend
    dtype: torch.dtype
    queries: int  # heads of each kind
    keys: int
    width: int
    value_width: int
    has_window: bool
    has_cap: bool
    has_sinks: bool = False
    has_chunks: bool = False

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> "Heads":
        shape = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
        features = bool(weighing.window), bool(weighing.cap), weighing.sinks is not None, weighing.has_chunks
        return Heads(backend_of(q.device), q.dtype, *shape, *features)


class ForestAttention:
    """For one pass over one pack. Tensors are [rows, heads, width]."""

    def __init__(self, pack: Pack, inputs: dict[str, Tensor], graph_size: Size | None = None):
        """With a `graph_size`, the calls must serve any pack up to that size, whose `run_arrays` are in `inputs`."""
        self.pack, self.inputs, self.graph_size = pack, inputs, graph_size
        self.size = graph_size or pack.size

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor:
        if weighing.window and weighing.window >= self.size.longest:
            weighing = weighing._replace(window=None)
        if kernel := choose_kernel(Heads.of(q, k, v, weighing)):
            return VarlenAttention.apply(q, k, v, kernel, self._runs, weighing)
        if self.graph_size:
            raise NotImplementedError("attention in tiles fits only its own pack")
        return self._tiles(q, k, v, weighing)

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of(self.pack, self.size, self.inputs)

    @cached_property
    def _tiles(self) -> TiledAttention:
        return TiledAttention(self.pack, backend_of(self.inputs["key starts"].device))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For transformers' own attention. cuDNN, which new cards prefer, builds a plan for every new shape."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def fused_kernels(heads: Heads) -> list[VarlenKernel]:
    """Those that the device has for such heads, fastest first."""
    kernels: list[VarlenKernel] = []
    if heads.backend.capability and not (heads.has_cap or heads.has_chunks):
        if Flash.serves(heads.backend.capability, heads.dtype, heads.width, heads.value_width):
            kernels.append(Flash())
        if MemoryEfficient.serves(heads.width, heads.value_width, heads.has_window) and not heads.has_sinks:
            kernels.append(MemoryEfficient())
    return kernels


@cache
def choose_kernel(heads: Heads) -> VarlenKernel | None:
    """The first that agrees with the tiles, forward and backward. None stands for the tiles."""
    for kernel in fused_kernels(heads):
        with falling_back(kernel.name):
            _try_out(kernel, heads)
            return kernel
    return None


def _try_out(kernel: VarlenKernel, heads: Heads) -> None:
    pack = branching_pack()
    inputs = {name: heads.backend.upload(array) for name, array in run_arrays(pack, pack.size).items()}
    runs, real = Runs.of(pack, pack.size, inputs), slice(-pack.padding)
    (sinks,) = random_tensors([[heads.queries]], heads.dtype, heads.backend.device) if heads.has_sinks else [None]
    weighing = Weighing(2 * heads.width**-0.5, TRIAL_WINDOW if heads.has_window else None, sinks=sinks)

    def outcome(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Tensor]:
        widths = [heads.width, heads.width, heads.value_width, heads.value_width]
        counts = [heads.queries, heads.keys, heads.keys, heads.queries]
        shapes = [(len(pack), count, width) for count, width in zip(counts, widths, strict=True)]
        q, k, v, dy = random_tensors(shapes, heads.dtype, heads.backend.device)
        y = attend(q.requires_grad_(), k.requires_grad_(), v.requires_grad_())[real]
        return [y.detach(), *torch.autograd.grad(y, (q, k, v), dy[real])]

    with outside_autograd():
        got = outcome(lambda q, k, v: VarlenAttention.apply(q, k, v, kernel, runs, weighing))
        expected = outcome(lambda q, k, v: TiledAttention(pack, heads.backend)(q, k, v, weighing))
    check_close(got, expected, heads.dtype)
