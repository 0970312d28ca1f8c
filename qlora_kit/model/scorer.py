"""Pack -> log-probabilities of the wanted tokens. Training, validation, scoring and comparison all come through here."""

import numpy as np
import torch
from torch import Tensor

from qlora_kit.model.device import to_device
from qlora_kit.model.paths import StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Example, Pack


class Scorer:
    def __init__(self, fast: StockPath, stock: StockPath, rejected: list[str] | None = None):
        self.fast, self.stock, self.device = fast, stock, stock.device
        self.rejected = rejected or []  # why each faster path is not in use

    def path(self, example: Example) -> StockPath:
        return self.fast if len(example.ids) <= self.fast.longest else self.stock

    def backward(self, pack: Pack, weights: np.ndarray, thrift: Thrift, dropout: bool) -> Tensor:
        """Add the gradient of -sum(weights x log-probabilities) to the adapters'. Both are per pair of `pack.rows`."""
        path = self.path(pack.examples[0])
        with torch.enable_grad(), path.installed(pack, thrift, dropout):
            wanted = to_device(pack.wanted, self.device)
            logprobs = path.head.logprobs(path.states(pack, thrift, dropout), wanted, thrift.lean)
            logprobs.backward(to_device(-weights.astype(np.float32), self.device))
        return logprobs.detach()

    @torch.no_grad()
    def states(self, pack: Pack, thrift: Thrift) -> tuple[StockPath, Tensor]:
        """The path that was taken, whose head reads the states, and a state per pair of `pack.rows`."""
        path = self.path(pack.examples[0])
        with path.installed(pack, thrift, False):
            return path, path.states(pack, thrift, False)

    @torch.no_grad()
    def score(self, pack: Pack, thrift: Thrift) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each example: its learned tokens' log-probabilities, and whether each is the likeliest token."""
        path, states = self.states(pack, thrift)
        logprobs, is_top = path.head.score(states, to_device(pack.wanted, self.device), thrift.lean)
        return list(zip(pack.per_example(logprobs.cpu().numpy()), pack.per_example(is_top.cpu().numpy()), strict=True))
