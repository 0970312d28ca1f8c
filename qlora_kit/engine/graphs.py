"""CUDA graphs for small packs, whose kernels take less time to run than to launch.

A pack is padded to one of a few fixed sizes, and its forest is data, so one recording of the forward and backward pass
serves all packs of that size. The sizes are those that the run will meet most. All are recorded before its first step,
and none is trusted until it has reproduced an ordinary pass on a different pack.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qlora_kit.kernels.trial import check_close
from qlora_kit.packing import Pack, Size

# Past these, a fast card is busy for longer than the launches take: in rows, and in rows times a layer's weights.
MOST_ROWS, LAUNCH_BOUND = 4096, 4e11
MOST_GRAPHS = 24
STEP = 128  # rows between one size and the next
MOST_PADDING = 4 * STEP
FEWEST_USES = 8  # a recording costs about three passes

Inputs = dict[str, Tensor]


@dataclass
class Pass:
    """One forward and backward pass, ready to run."""

    inputs: Inputs  # all that it reads on the device
    compute: Callable[[Inputs], Tensor]


@dataclass
class Recording:
    size: Size
    inputs: Inputs  # the graph reads these very tensors, and writes `output`
    output: Tensor
    launch: Callable[[], None]

    def holds(self, pack: Pack) -> bool:
        padding = self.size.rows - len(pack)
        needed = pack.size._replace(tokens=pack.size.tokens + padding, longest=max(pack.size.longest, padding))
        return 0 <= padding <= MOST_PADDING and all(a <= b for a, b in zip(needed, self.size, strict=True))

    def replay(self, inputs: Inputs) -> Tensor:
        torch._foreach_copy_([self.inputs[name] for name in inputs], list(inputs.values()))
        self.launch()
        return self.output.clone()


def common_sizes(sample: Sequence[Pack], repeats: float) -> dict[Size, list[Pack]]:
    """The sizes that are worth a graph, largest first, with their packs. The run has `repeats` times the sample's."""
    groups = defaultdict(list)
    for pack in sample:
        groups[len(pack) + -len(pack) % STEP].append(pack)
    sizes = {}
    for rows in sorted(groups, key=lambda rows: -len(groups[rows]))[:MOST_GRAPHS]:
        packs = groups[rows]
        if len(packs) >= 2 and len(packs) * repeats >= FEWEST_USES:
            most = Size(*np.max([pack.size for pack in packs], 0).tolist())
            scored = most.scored + -most.scored % STEP
            shared = max(pack.size.tokens - len(pack) for pack in packs)
            tokens = rows + shared + -shared % STEP
            longest = min(rows, most.longest + -most.longest % STEP)
            sizes[Size(rows, scored, most.examples, tokens, longest)] = packs
    return {size: sizes[size] for size in sorted(sizes, reverse=True)}


def record(sizes: Iterable[tuple[Size, Pass, Pass]], gradient: Tensor, dtype: torch.dtype) -> list[Recording]:
    """Each size is recorded on its first pass, and checked on its second. `gradient` is what all passes add to.

    Passes never overlap, so the graphs share their memory. If the largest comes first, the others fit into its blocks.
    """
    recordings = []
    with _recording_stream() as pool:
        for size, first, second in sizes:
            gradient.zero_()
            expected = [second.compute(second.inputs), gradient.clone()]  # it also warms the stream up
            torch.cuda.empty_cache()
            recordings.append(Recording(size, first.inputs, *_capture(first.compute, first.inputs, pool)))
            gradient.zero_()
            check_close([recordings[-1].replay(second.inputs), gradient], expected, dtype)
    return recordings[::-1]


@contextmanager
def _recording_stream() -> Iterator[Any]:
    """The default stream can't be captured. Gives a pool for the graphs' memory."""
    gc.collect()  # a gradient node remembers the stream that it was made on, and garbage can keep an old one in use
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # each stream has its own free blocks
    with torch.cuda.stream(torch.cuda.Stream()):
        try:
            yield torch.cuda.graph_pool_handle()
        finally:
            torch.cuda.synchronize()


def _capture(compute: Callable[[Inputs], Tensor], inputs: Inputs, pool: Any) -> tuple[Tensor, Callable[[], None]]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        output = compute(inputs)
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _leave_spoiled_capture(pool)
            raise
    return output, graph.replay


def _leave_spoiled_capture(pool: Any) -> None:
    """When CUDA refuses a capture, torch 2.11 leaves its allocator and its random generator in capture mode."""
    with suppress(RuntimeError):  # later releases have done it
        torch.cuda.memory._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch.cuda.memory._cuda_releasePool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()  # only the end of a whole capture resets the generator
