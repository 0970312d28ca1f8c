"""From final hidden states to log-probabilities, a chunk of rows at a time, so that the full logits never exist.

A log-probability's derivative by its hidden state is one short row, (onehot - softmax) W. It is worked out while the
chunk's logits are at hand, so the backward pass has no logits to keep or to compute again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_kit.backend import Backend, backend_of
from qlora_kit.kernels.elementwise import Kernels, shaped
from qlora_kit.kernels.linear import Projection


def chunk_rows(vocabulary: int, backend: Backend, lean: bool) -> int:
    return max(16, (backend.lean_head_logits if lean else backend.head_logits) // vocabulary)


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) for each row of log-probabilities."""
    return (p.exp() * (p - q)).sum(-1)


@dataclass
class Head:
    """Any function that gives logits. Autograd computes each chunk again for its gradient."""

    logits: Callable[[Tensor], Tensor]
    vocabulary: int
    kernels: Kernels
    scale: float = 1
    cap: float | None = None

    def chunks(self, rows: Tensor, lean: bool = False) -> list[slice]:
        count = -(-len(rows) // chunk_rows(self.vocabulary, backend_of(rows.device), lean))
        return [slice(len(rows) * index // count, len(rows) * (index + 1) // count) for index in range(count)]

    def distributions(self, states: Tensor) -> Tensor:
        return shaped(self.logits(states), self.scale, self.cap).log_softmax(-1)

    def logprobs(self, states: Tensor, wanted: Tensor, lean: bool) -> Tensor:
        def pick(states: Tensor, wanted: Tensor) -> Tensor:
            return self.distributions(states).gather(1, wanted[:, None])[:, 0]

        chunks = self.chunks(states, lean=True)  # autograd's copies then fit where a frozen head's chunk would
        return torch.cat([checkpoint(pick, states[c], wanted[c], use_reentrant=False) for c in chunks])

    def score(self, states: Tensor, wanted: Tensor, lean: bool) -> tuple[Tensor, Tensor]:
        """Without gradients: the log-probabilities, and whether each token is the likeliest."""
        at = self.kernels.log_softmax_at
        parts = [at(self.logits(states[c]), wanted[c], self.scale, self.cap, False) for c in self.chunks(states, lean)]
        return torch.cat([logprobs for logprobs, _ in parts]), torch.cat([is_top for _, is_top in parts])


@dataclass(kw_only=True)
class FrozenHead(Head):
    """A frozen linear head, but for the rows of any tokens that are being trained."""

    frozen: Projection
    trained_ids: Tensor | None = None
    trained_rows: Tensor | None = None

    def logprobs(self, states: Tensor, wanted: Tensor, lean: bool) -> Tensor:
        rows = None if self.trained_rows is None else self.trained_rows.to(states.dtype)
        return _Logprobs.apply(states, rows, wanted, self, lean)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor | None, wanted: Tensor, head: FrozenHead, lean: bool) -> Tensor:
        weight, bias, ids = head.frozen.weight(states.dtype), head.frozen.bias, head.trained_ids
        logprobs, by_state, by_row = [], torch.empty_like(states), []
        for chunk in head.chunks(states, lean):
            logits = nn.functional.linear(states[chunk], weight, bias)
            if rows is not None:
                logits[:, ids] = nn.functional.linear(states[chunk], rows, None if bias is None else bias[ids])
            picked, slope = head.kernels.log_softmax_at(logits, wanted[chunk], head.scale, head.cap, True)
            logprobs.append(picked)
            if rows is None:
                torch.mm(slope, weight, out=by_state[chunk])
            else:
                by_row.append(slope[:, ids])
                torch.addmm(by_row[-1] @ rows, slope.index_fill_(1, ids, 0), weight, out=by_state[chunk])
            del logits, slope
        ctx.save_for_backward(by_state, *((torch.cat(by_row), states) if by_row else ()))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        by_state, *for_rows = ctx.saved_tensors
        drows = (for_rows[0] * -upstream[:, None]).T @ for_rows[1].float() if for_rows else None
        return (by_state * -upstream[:, None]).to(by_state.dtype), drows, None, None, None
