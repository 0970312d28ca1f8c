"""CUDA graphs for small packs, whose kernels take less time to run than to launch.

A pack is padded to one of a few fixed sizes, and its forest is data, so one recording of the forward and backward pass
serves all packs of that size. No recording is trusted until it has reproduced an ordinary pass on a different pack.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_kit.console import say
from qlora_kit.model.device import to_device
from qlora_kit.packing import Pack, padded

LARGEST, STEP, MOST_GRAPHS = 4096, 256, 24
TOLERANCE = 0.01  # the kernels are the same; only the order of atomic additions can differ

Inputs = dict[str, Tensor]


@dataclass
class Recording:
    inputs: Inputs  # the graph reads these very tensors, and writes `output`
    output: Tensor
    replay: Callable[[], None]
    is_checked: bool = False


class Graphs:
    def __init__(self, gradient: Tensor, largest: int = LARGEST):
        """`gradient` is the flat tensor that every pass adds to."""
        self.gradient, self.largest = gradient, largest
        self.recordings: dict[tuple[int, int], Recording] = {}
        self.pool: object = None

    def fixed_size(self, pack: Pack) -> Pack | None:
        rows, pairs = -(-len(pack) // STEP) * STEP, -(-len(pack.rows) // STEP) * STEP
        has_room = (rows, pairs) in self.recordings or len(self.recordings) < MOST_GRAPHS
        return padded(pack, rows, pairs) if rows <= self.largest and has_room else None

    def run(self, arrays: dict[str, np.ndarray], compute: Callable[[Inputs], Tensor]) -> Tensor:
        size = len(arrays["tokens"]), len(arrays["rows"])
        inputs = {name: to_device(array, self.gradient.device) for name, array in arrays.items()}
        recording = self.recordings.get(size)
        if recording is None:
            output = compute(inputs)  # this also compiles and allocates all that can't be done while recording
            try:
                self.recordings[size] = self._record(inputs, compute)
            except RuntimeError as error:
                self._give_up(str(error).partition("\n")[0])
            return output
        torch._foreach_copy_([recording.inputs[name] for name in inputs], list(inputs.values()))
        if not recording.is_checked:
            return self._check(recording, lambda: compute(inputs))
        recording.replay()
        return recording.output.clone()

    def _record(self, inputs: Inputs, compute: Callable[[Inputs], Tensor]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            output = compute(inputs)
        self.pool = graph.pool()  # passes never overlap, so all graphs share their memory
        return Recording(inputs, output, graph.replay)

    def _check(self, recording: Recording, compute: Callable[[], Tensor]) -> Tensor:
        earlier = self.gradient.clone()
        self.gradient.zero_()
        recording.replay()
        replayed = self.gradient.clone()
        self.gradient.zero_()
        output = compute()
        pairs = ((recording.output, output), (replayed, self.gradient))
        recording.is_checked = all((got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs)
        if not recording.is_checked and self.gradient.isfinite().all():  # a float16 overflow proves nothing
            self._give_up("a replay differed from the ordinary pass")
        self.gradient += earlier
        return output

    def _give_up(self, reason: str) -> None:
        self.largest, self.recordings = 0, {}
        say(f"Going on without CUDA graphs: {reason}.")
