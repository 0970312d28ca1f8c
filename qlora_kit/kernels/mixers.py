"""What layers that carry state compute along a pack's forest, by the fastest kernel that is right on this device."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_kit.backend import Backend, backend_of
from qlora_kit.kernels.chunks import CHUNK, Block, levels_of
from qlora_kit.kernels.convolution import Convolve, Seams
from qlora_kit.kernels.recurrence import Recur
from qlora_kit.kernels.routes import Routes
from qlora_kit.kernels.trial import branching_pack, check_close, falling_back, outside_autograd, random_tensors
from qlora_kit.packing import Pack


class States(NamedTuple):
    """All of a layer's recurrence that a kernel's fitness depends on."""

    backend: Backend
    dtype: torch.dtype
    key_heads: int
    key_width: int
    heads: int
    width: int
    is_delta_rule: bool

    @staticmethod
    def of(k: Tensor, v: Tensor, beta: Tensor | None) -> "States":
        return States(backend_of(v.device), v.dtype, k.shape[1], k.shape[2], v.shape[1], v.shape[2], beta is not None)

    @property
    def may_use_fla(self) -> bool:
        return self.backend.capability is not None and self.backend.capability >= (8, 0) and self.dtype.itemsize == 2

    @property
    def chunks_together(self) -> int:
        return max(1, self.backend.block_elements // (CHUNK * self.heads * max(self.key_width, self.width)))


class Forest:
    """For one pass over one pack."""

    def __init__(self, pack: Pack, backend: Backend):
        self.pack, self.backend = pack, backend
        self._seams: dict[int, Seams] = {}
        self._levels: dict[int, list[list[Block]]] = {}

    @cached_property
    def routes(self) -> Routes:
        return Routes(self.pack, self.backend)

    def convolve(self, x: Tensor, layer: nn.Conv1d) -> Tensor:
        taps = layer.weight.shape[2]
        if taps not in self._seams:
            self._seams[taps] = Seams.of(self.pack, taps, self.backend)
        return Convolve.apply(x, layer.weight[:, 0].T.contiguous().to(x.dtype), layer.bias, self._seams[taps])

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None) -> Tensor:
        """As recurrence.py has it, but g and beta are [rows, heads]."""
        states = States.of(k, v, beta)
        if not is_fla_right(states):
            return self.in_chunks(states, q, k, v, g, beta)
        return checkpoint(self.by_fla, q, k, v, g, beta, use_reentrant=False, preserve_rng_state=False)

    def in_chunks(self, states: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        together = states.chunks_together
        if together not in self._levels:
            self._levels[together] = levels_of(self.pack, together, self.backend)
        return Recur.apply(self._levels[together], q, k, v, g[..., None], None if beta is None else beta[..., None])

    def by_fla(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        """Its Triton kernels take the routes end to end. They are gathered again in the backward pass."""
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        rows, places, chunks, options = self._end_to_end
        q, k, v, g = (x.index_select(0, rows)[None] for x in (q, k, v, g))
        if beta is None:
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
            y, _ = chunk_simple_gla(q, k, v, g, scale=1.0, **options)
        else:
            beta = beta.index_select(0, rows)[None]
            y, _ = chunk_gated_delta_rule(
                q, k, v, g, beta, scale=1.0, use_qk_l2norm_in_kernel=True, chunk_indices=chunks, **options
            )
        return y[0].index_select(0, places)

    @cached_property
    def _end_to_end(self) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        rows, places = np.concatenate(self.pack.routes), np.zeros(len(self.pack), np.int64)
        places[rows] = np.arange(len(rows))
        starts, upload = np.cumsum([0, *map(len, self.pack.routes)]), self.backend.upload
        # Each chunk's route and its place there. fla would send these itself, and wait for the device.
        chunks = [
            (index, place) for index, route in enumerate(self.pack.routes) for place in range(-(-len(route) // CHUNK))
        ]
        return (
            upload(rows),
            upload(places),
            upload(np.array(chunks)),
            {"cu_seqlens": upload(starts), "cu_seqlens_cpu": torch.tensor(starts)},
        )


@cache
def is_fla_right(states: States) -> bool:
    """Whether it runs here, and agrees with our chunks forward and backward."""
    if not states.may_use_fla:
        return False
    with falling_back("fla-core's kernels"), outside_autograd():
        forest = Forest(branching_pack(), states.backend)
        keys, values = (
            (len(forest.pack), states.key_heads, states.key_width),
            (len(forest.pack), states.heads, states.width),
        )
        shapes = [keys, keys, values, values[:2], values[:2], values]
        q, k, v, g, beta, dy = random_tensors(shapes, states.dtype, states.backend.device)
        inputs = [q, k, v, -0.1 * g.float().abs(), beta.sigmoid() if states.is_delta_rule else None]
        wanted = [x.requires_grad_() for x in inputs if x is not None]
        got, expected = (
            [
                y[: -forest.pack.padding].detach(),
                *torch.autograd.grad(y[: -forest.pack.padding], wanted, dy[: -forest.pack.padding]),
            ]
            for y in (forest.by_fla(*inputs), forest.in_chunks(states, *inputs))
        )
        check_close(got, expected, states.dtype)
        return True
    return False
