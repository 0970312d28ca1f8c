"""Pack -> log-probabilities of the wanted tokens. Training, validation, scoring and comparison all use it."""

import numpy as np
import torch
from torch import Tensor

from qlora_kit.model.device import release_memory, to_device
from qlora_kit.model.graphs import Inputs, Pass, Recording, record
from qlora_kit.model.paths import StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.trial import falling_back
from qlora_kit.packing import Pack, Size, padded


class Scorer:
    def __init__(self, fast: StockPath, stock: StockPath, rejected: list[str] | None = None):
        self.fast, self.stock, self.device = fast, stock, stock.device
        self.rejected = rejected or []  # why each faster path is not in use
        self.graphs: list[Recording] = []  # smallest first

    def backward(self, pack: Pack, weights: np.ndarray, thrift: Thrift, dropout: bool) -> Tensor:
        """Add the gradient of -sum(weights x log-probabilities) to the adapters'. Both are per pair of `pack.rows`."""
        path, sized = self._route(pack)
        graphs = self.graphs if path is self.fast and not thrift.layers else []
        if graph := next((graph for graph in graphs if graph.holds(pack)), None):
            logprobs = graph.replay(self._pass(path, pack, graph.size, weights, thrift, dropout))
        else:
            work = self._pass(path, pack, sized.size, weights, thrift, dropout)
            logprobs = work.compute(work.upload(self.device))
        return logprobs[: len(weights)]

    def _pass(
        self, path: StockPath, pack: Pack, size: Size, weights: np.ndarray, thrift: Thrift, dropout: bool
    ) -> Pass:
        sized = padded(pack, size.rows, size.scored)
        upstream = np.pad(-weights, (0, size.scored - len(weights))).astype(np.float32)

        def compute(inputs: Inputs) -> Tensor:
            with torch.enable_grad(), path.installed(sized, thrift, dropout):
                logprobs = path.head.logprobs(path.states(sized, size, inputs, thrift), inputs["wanted"], thrift.lean)
                logprobs.backward(inputs["upstream"])
            return logprobs.detach()

        return Pass(path.arrays(sized, size, dropout) | {"upstream": upstream}, compute)

    def record_graphs(self, sizes: dict[Size, list[Pack]], gradient: Tensor, dropout: bool) -> None:
        """Each size comes with at least two packs that it holds."""

        def pass_over(pack: Pack, size: Size) -> Pass:
            return self._pass(self.fast, pack, size, np.ones(len(pack.rows)), Thrift(), dropout)

        passes = [(size, pass_over(packs[0], size), pass_over(packs[1], size)) for size, packs in sizes.items()]
        with falling_back("CUDA graphs"):
            self.graphs = record(passes, gradient, self.fast.dtype)
        release_memory()

    @torch.no_grad()
    def states(self, pack: Pack, thrift: Thrift) -> tuple[StockPath, Tensor]:
        """The path that was taken, whose head reads the states, and a state per pair of `pack.rows`."""
        path, sized = self._route(pack)
        inputs = {name: to_device(array, self.device) for name, array in path.arrays(sized, sized.size, False).items()}
        with path.installed(sized, thrift, False):
            return path, path.states(sized, sized.size, inputs, thrift)[: len(pack.rows)]

    @torch.no_grad()
    def score(self, pack: Pack, thrift: Thrift) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each example: its learned tokens' log-probabilities, and whether each is the likeliest token."""
        path, states = self.states(pack, thrift)
        logprobs, is_top = path.head.score(states, to_device(pack.wanted, self.device), thrift.lean)
        return list(zip(pack.per_example(logprobs.cpu().numpy()), pack.per_example(is_top.cpu().numpy()), strict=True))

    def _route(self, pack: Pack) -> tuple[StockPath, Pack]:
        path = self.fast if len(pack.examples[0].ids) <= self.fast.longest else self.stock
        return path, path.sized(pack)
