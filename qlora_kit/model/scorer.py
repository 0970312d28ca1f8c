"""Pack -> log-probabilities of the wanted tokens. Training, validation, scoring and comparison all use it."""

import numpy as np
import torch
from torch import Tensor

from qlora_kit.model.device import to_device
from qlora_kit.model.graphs import Graphs, Inputs
from qlora_kit.model.paths import StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Pack


class Scorer:
    def __init__(self, fast: StockPath, stock: StockPath, rejected: list[str] | None = None):
        self.fast, self.stock, self.device = fast, stock, stock.device
        self.rejected = rejected or []  # why each faster path is not in use
        self.graphs: Graphs | None = None

    def backward(self, pack: Pack, weights: np.ndarray, thrift: Thrift, dropout: bool) -> Tensor:
        """Add the gradient of -sum(weights x log-probabilities) to the adapters'. Both are per pair of `pack.rows`."""
        path, sized = self._route(pack)
        graphs = self.graphs if path is self.fast and not thrift.layers else None
        fixed = graphs.fixed_size(pack) if graphs else None
        sized = sized if fixed is None else fixed
        upstream = np.pad(-weights, (0, len(sized.rows) - len(weights))).astype(np.float32)
        arrays = path.arrays(sized, dropout) | {"upstream": upstream}

        def compute(inputs: Inputs) -> Tensor:
            with torch.enable_grad(), path.installed(sized, thrift, dropout):
                logprobs = path.head.logprobs(path.states(sized, inputs, thrift), inputs["wanted"], thrift.lean)
                logprobs.backward(inputs["upstream"])
            return logprobs.detach()

        logprobs = graphs.run(arrays, compute) if graphs and fixed else compute(self._upload(arrays))
        return logprobs[: len(weights)]

    @torch.no_grad()
    def states(self, pack: Pack, thrift: Thrift) -> tuple[StockPath, Tensor]:
        """The path that was taken, whose head reads the states, and a state per pair of `pack.rows`."""
        path, sized = self._route(pack)
        with path.installed(sized, thrift, False):
            return path, path.states(sized, self._upload(path.arrays(sized, False)), thrift)[: len(pack.rows)]

    @torch.no_grad()
    def score(self, pack: Pack, thrift: Thrift) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each example: its learned tokens' log-probabilities, and whether each is the likeliest token."""
        path, states = self.states(pack, thrift)
        logprobs, is_top = path.head.score(states, to_device(pack.wanted, self.device), thrift.lean)
        return list(zip(pack.per_example(logprobs.cpu().numpy()), pack.per_example(is_top.cpu().numpy()), strict=True))

    def _route(self, pack: Pack) -> tuple[StockPath, Pack]:
        path = self.fast if len(pack.examples[0].ids) <= self.fast.longest else self.stock
        return path, path.sized(pack)

    def _upload(self, arrays: dict[str, np.ndarray]) -> Inputs:
        return {name: to_device(array, self.device) for name, array in arrays.items()}
