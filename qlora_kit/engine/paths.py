"""A path leads from a Pack to the log-probabilities of its wanted tokens. It says what it can do, and what that costs.

Between passes the model is always the plain PEFT model, ready to generate or be saved. A path that needs other modules
puts them in for the length of one forward and backward pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.engine.objective import Objective
from qlora_kit.engine.standins import StandIn, Swap, swapped
from qlora_kit.kernels.head import Head
from qlora_kit.packing import Pack, Size, padded
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_layers

Arrays = dict[str, np.ndarray]
Inputs = dict[str, Tensor]  # the same, on the device
Scores = tuple[np.ndarray, np.ndarray]  # for each learned token: its log-probability, and whether it is the likeliest


@dataclass(frozen=True)
class Work:
    """One pass over one pack."""

    pack: Pack
    recomputation: Recomputation = field(default_factory=Recomputation)
    dropout: bool = False
    graph_size: Size | None = None  # if the pass is recorded, and so must serve any pack up to that size

    @property
    def size(self) -> Size:
        return self.graph_size or self.pack.size


class Path(ABC):
    name: str  # only for the user to read
    head: Head
    longest: float = 0  # of the examples that may share a pack
    pads: bool = False  # some modules run on the pack's routes
    can_record: bool = False  # as a CUDA graph

    def __init__(self, model: nn.Module, base: Base):
        self.model, self.base, self.backend = model, base, base.backend
        self.layers = decoder_layers(model)[1]

    @abstractmethod
    def footprint(self) -> Footprint: ...

    @abstractmethod
    def _arrays(self, work: Work) -> Arrays:
        """What `_running` reads on the device."""

    @abstractmethod
    def _running(self, work: Work, inputs: Inputs) -> AbstractContextManager[Tensor]:
        """Gives what the head reads, for each pair of `pack.rows`. A backward pass must happen inside."""

    def _rows(self, pack: Pack) -> int:
        """To which a pack is padded."""
        return len(pack)

    def work(self, pack: Pack, recomputation: Recomputation, dropout: bool = False, size: Size | None = None) -> Work:
        rows, scored = (size.rows, size.scored) if size else (self._rows(pack), len(pack.rows))
        return Work(padded(pack, rows, scored), recomputation, dropout, size)

    def arrays(self, work: Work) -> Arrays:
        return self._arrays(work) | {"wanted": work.pack.wanted}

    def arrays_for_loss(self, work: Work, terms: np.ndarray, weight: float) -> Arrays:
        """`terms` are the objective's, and the gradient is that of `weight` times its loss."""
        pack, size = work.pack, work.size
        owners = np.zeros((size.examples, size.scored), np.float32)
        for index, pairs in enumerate(pack.per_example(np.arange(len(pack.rows)))):
            owners[index, pairs] = 1
        terms = np.pad(terms, ((0, size.examples - len(terms)), (0, 0))).astype(np.float32)
        return self.arrays(work) | {"owners": owners, "terms": terms, "weight": np.array(weight, np.float32)}

    def upload(self, arrays: Arrays) -> Inputs:
        return {name: self.backend.upload(array) for name, array in arrays.items()}

    @contextmanager
    def logprobs(self, work: Work, inputs: Inputs) -> Iterator[Tensor]:
        """For each pair of `pack.rows`, ready for a backward pass."""
        with torch.enable_grad(), self._running(work, inputs) as states:
            yield self.head.logprobs(states, inputs["wanted"], work.recomputation.is_lean)

    def backward(self, work: Work, objective: Objective, inputs: Inputs) -> Tensor:
        """Adds to the adapters' gradients, and returns the objective's figures. It takes the `arrays_for_loss`."""
        with self.logprobs(work, inputs) as logprobs:
            figures = objective.add_up((inputs["owners"] * logprobs).sum(1), inputs["terms"])
            figures[0].backward(inputs["weight"])
        return figures.detach()

    @torch.no_grad()
    def states(self, pack: Pack, recomputation: Recomputation) -> Tensor:
        """What the head reads, for each pair of `pack.rows`."""
        work = self.work(pack, recomputation)
        with self._running(work, self.upload(self._arrays(work))) as states:
            return states

    @torch.no_grad()
    def score(self, pack: Pack, recomputation: Recomputation) -> list[Scores]:
        states, wanted = self.states(pack, recomputation), self.backend.upload(pack.wanted)
        logprobs, is_top = self.head.score(states, wanted, recomputation.is_lean)
        return list(zip(pack.per_example(logprobs.cpu().numpy()), pack.per_example(is_top.cpu().numpy()), strict=True))

    def _recomputing(self, recomputation: Recomputation) -> AbstractContextManager[None]:
        """The first layers are the ones recomputed: by their turn, the later ones have freed their memory."""
        return swapped(
            Swap(self.layers, str(index), StandIn(layer, partial(recomputation.run, layer)))
            for index, layer in enumerate(list(self.layers)[: recomputation.layers])
        )
