"""The ways to trade time for memory. None of them changes the result."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qlora_kit.backend import backend_of

PIECE = 2**24  # elements. Pinned memory comes in powers of two, which would waste up to half of a whole tensor's.


@dataclass(frozen=True, order=True)
class Recomputation:
    layers: int = 0  # how many of the first layers keep only their input, and run again in the backward pass
    slices: int = 0  # that the MLP runs in

    @property
    def is_lean(self) -> bool:
        """The last resort. Beside the slices, layer inputs wait on the host, and the head runs in smaller chunks."""
        return self.slices > 0

    def run(self, layer: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """One of the layers that are recomputed."""
        if not torch.is_grad_enabled():
            return layer(x, *args, **kwargs)
        with _kept_on_host() if self.is_lean and backend_of(x.device).has_own_memory else nullcontext():
            return checkpoint(lambda x: layer(x, *args, **kwargs), x, use_reentrant=False)

    def in_slices(self, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        """A function that treats each row alone, and so can run in slices that each keep only their inputs."""
        if self.slices < 2:
            return function(*inputs)
        slices = zip(*([None] * self.slices if x is None else x.tensor_split(self.slices) for x in inputs), strict=True)
        return torch.cat([checkpoint(function, *parts, use_reentrant=False) for parts in slices])


def _kept_on_host() -> AbstractContextManager[None]:
    """Like `save_on_cpu`, which in torch 2.11 waits for each copy. Their order in the stream is enough."""

    def put_away(x: Tensor) -> tuple[list[Tensor], torch.Size, torch.device]:
        return [piece.to("cpu", non_blocking=True) for piece in x.detach().flatten().split(PIECE)], x.shape, x.device

    def fetch(stored: tuple[list[Tensor], torch.Size, torch.device]) -> Tensor:
        pieces, shape, device = stored
        x = torch.empty(shape, dtype=pieces[0].dtype, device=device)
        for target, piece in zip(x.view(-1).split(PIECE), pieces, strict=True):
            target.copy_(piece, non_blocking=True)
        return x

    return torch.autograd.graph.saved_tensors_hooks(put_away, fetch)
