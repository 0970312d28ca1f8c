"""The ways to trade time for memory. None of them changes the result."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Thrift:
    layers: int = 0  # how many layers keep only their input, and run again in the backward pass
    slices: int = 0  # that the MLP runs in

    @property
    def lean(self) -> bool:
        """The last resort. Beside the slices, layer inputs wait on the host, and the head runs in smaller chunks."""
        return self.slices > 0

    def run(self, index: int, layer: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The first layers are the ones recomputed: by their turn, the later ones have freed their memory."""
        if index >= self.layers or not torch.is_grad_enabled():
            return layer(x, *args, **kwargs)
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if self.lean and x.is_cuda else nullcontext():
            return checkpoint(lambda x: layer(x, *args, **kwargs), x, use_reentrant=False)

    def rowwise(self, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        """A function that treats each row alone, and so can run in slices that each keep only their inputs."""
        if self.slices < 2:
            return function(*inputs)
        slices = zip(*([None] * self.slices if x is None else x.tensor_split(self.slices) for x in inputs), strict=True)
        return torch.cat([checkpoint(function, *parts, use_reentrant=False) for parts in slices])
