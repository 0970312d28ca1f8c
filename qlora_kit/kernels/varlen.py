"""Attention over a pack's forest in one call to a fused GPU kernel for sequences of varying length.

The forest is cut into runs, in which each row is the child of the one before. A run's keys are its first row's
ancestors and then its own rows, so it is causal attention whose last query lines up with its last key:

    token        a  b  c  d  e  f
    runs         a b c     d       e f
    their keys   a b c     a b d   e f

Keys are gathered for the call, and again in the backward pass. Tensors are [rows, heads, width].

The kernels are called as operators, because `torch.nn.attention.varlen` changes its arguments between releases, and
may choose cuDNN, which builds a plan for every new shape.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from qlora_kit.kernels.weighing import Weighing
from qlora_kit.packing import Pack, Size


def run_arrays(pack: Pack, size: Size) -> dict[str, np.ndarray]:
    """The runs, in arrays whose shapes depend only on `size`, which is at least the pack's own."""
    keys = [*pack.routes, np.arange(len(pack) - pack.padding, len(pack))]  # the padding's results count for nothing
    query_ends = [*(route[-1] + 1 for route in pack.routes), len(pack)]
    key_ends = np.cumsum([len(run) for run in keys])
    arrays = {
        name: np.pad([0, *ends], (0, size.examples + 1 - len(keys)), "edge").astype(np.int32)  # spare runs are empty
        for name, ends in (("query starts", query_ends), ("key starts", key_ends))
    }
    if size.tokens > size.rows:  # or else nothing is shared, and the keys are in their places already
        spare = (0, size.tokens - key_ends[-1])
        arrays["key rows"] = np.pad(np.concatenate(keys), spare)
        # The kernel leaves the gradients of spare keys unwritten, so they go to a row past the end.
        arrays["gradient rows"] = np.pad(np.concatenate(keys), spare, constant_values=len(pack))
    return arrays


@dataclass
class Runs:
    query_starts: Tensor
    key_starts: Tensor
    key_rows: Tensor | None
    gradient_rows: Tensor | None
    longest: int  # no run has more queries or keys

    @staticmethod
    def of(pack: Pack, size: Size, inputs: dict[str, Tensor]) -> "Runs":
        """`inputs` has the `run_arrays`, on the device."""
        gathering = inputs.get("key rows"), inputs.get("gradient rows")
        longest = max(size.longest, pack.padding, 2)  # given 1, the flash kernel assumes that no run is empty
        return Runs(inputs["query starts"], inputs["key starts"], *gathering, longest)

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_starts, self.key_starts, self.longest, self.longest

    def gather(self, x: Tensor) -> Tensor:
        return x if self.key_rows is None else x.index_select(0, self.key_rows)

    def scatter(self, dx: Tensor, rows: int) -> Tensor:
        """The gradient of `gather`. It adds in float32, since a shared row collects from many runs."""
        if self.gradient_rows is None:
            return dx
        total = dx.new_zeros(rows + 1, *dx.shape[1:], dtype=torch.float32)
        return total.index_add_(0, self.gradient_rows, dx.float())[:rows].to(dx.dtype)


class VarlenKernel(Protocol):
    name: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float, window: int | None) -> list[Tensor]:
        """The output, followed by whatever else `backward` needs."""

    def backward(
        self, dy: Tensor, qkv: list[Tensor], kept: list[Tensor], runs: Runs, scale: float, window: int | None
    ) -> tuple[Tensor, ...]: ...


class Flash:
    """FlashAttention 2."""

    name = "flash attention"

    @staticmethod
    def serves(capability: tuple[int, int], dtype: torch.dtype, width: int, value_width: int) -> bool:
        return capability >= (8, 0) and dtype.itemsize == 2 and width == value_width <= 256 and width % 8 == 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float, window: int | None) -> list[Tensor]:
        *kept, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *runs.bounds, dropout_p=0, is_causal=True, return_debug_mask=False, **self._options(scale, window)
        )
        return kept

    def backward(
        self, dy: Tensor, qkv: list[Tensor], kept: list[Tensor], runs: Runs, scale: float, window: int | None
    ) -> tuple[Tensor, ...]:
        y, logsumexp, random_state, unused = kept
        options = {"dropout_p": 0, "is_causal": True, "rng_state": random_state, "unused": unused}
        return torch.ops.aten._flash_attention_backward(
            dy, *qkv, y, logsumexp, *runs.bounds, **options, **self._options(scale, window)
        )

    def _options(self, scale: float, window: int | None) -> dict[str, Any]:
        """Its window counts the keys before the query's own."""
        return {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}


class MemoryEfficient:
    """For older cards, float32 and very wide heads. It needs a key head for each query head.

    It takes no window: its backward pass lines a window up with the first key, and its forward pass with the last.
    """

    name = "memory-efficient attention"
    CAUSAL_FROM_BOTTOM_RIGHT = 2

    @staticmethod
    def serves(width: int, value_width: int, has_window: bool) -> bool:
        return width % 8 == 0 and value_width % 8 == 0 and not has_window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float, window: int | None) -> list[Tensor]:
        options = {"dropout_p": 0, "custom_mask_type": self.CAUSAL_FROM_BOTTOM_RIGHT, "scale": scale}
        y, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            *self._as_batch(q, k, v), None, *runs.bounds, compute_log_sumexp=True, **options
        )
        return [y[0], logsumexp, seed, offset]

    def backward(
        self, dy: Tensor, qkv: list[Tensor], kept: list[Tensor], runs: Runs, scale: float, window: int | None
    ) -> tuple[Tensor, ...]:
        y, logsumexp, seed, offset = kept
        options = {"dropout_p": 0, "custom_mask_type": self.CAUSAL_FROM_BOTTOM_RIGHT, "scale": scale}
        options |= {"philox_seed": seed, "philox_offset": offset, "bias_requires_grad": False}
        dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
            dy[None], *self._as_batch(*qkv), None, y[None], *runs.bounds, logsumexp, **options
        )
        key_heads = qkv[1].shape[1]
        return dq[0], *(dx[0].unflatten(1, (key_heads, -1)).sum(2) for dx in (dk, dv))

    def _as_batch(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        group = q.shape[1] // k.shape[1]
        return [q[None], k.repeat_interleave(group, 1)[None], v.repeat_interleave(group, 1)[None]]


class VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: VarlenKernel, runs: Runs, weighing: Weighing
    ) -> Tensor:
        scale, window, _, sinks = weighing  # no kernel serves a layer with a cap
        ctx.kernel, ctx.runs, ctx.settings = kernel, runs, (scale, window)
        kept = kernel.forward(q, runs.gather(k), runs.gather(v), runs, scale, window)
        if sinks is not None:  # A sink is one more key, whose value is zero. The backward pass needs only these two.
            y, logsumexp = kept[:2]
            kept[0] = y.mul_(torch.sigmoid(logsumexp - sinks[:, None]).T[..., None])
            kept[1] = torch.logaddexp(logsumexp, sinks[:, None].float())
        ctx.save_for_backward(q, k, v, *kept)
        return kept[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (q, k, v, *kept), runs = ctx.saved_tensors, ctx.runs
        dq, dk, dv = ctx.kernel.backward(dy, [q, runs.gather(k), runs.gather(v)], kept, runs, *ctx.settings)
        return dq, runs.scatter(dk, len(k)), runs.scatter(dv, len(v)), None, None, None
