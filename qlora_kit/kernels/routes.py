"""A pack as a batch, with a row for each route from a root to a leaf. Any causal layer can run on that.

token    a  b  c  d  e  f          routes    a b c
                                             a b d
                                             e f .     padded on the right, where nothing earlier sees it
"""

import numpy as np
from torch import Tensor

from qlora_kit.backend import Backend
from qlora_kit.packing import Pack


class Routes:
    def __init__(self, pack: Pack, backend: Backend):
        count, longest = len(pack.routes), max(map(len, pack.routes))
        self.shape = count, longest + (longest == count)  # so that a layer's two axes can be told apart
        rows, places = np.zeros(self.shape, np.int64), np.zeros(len(pack), np.int64)
        for index, route in enumerate(pack.routes):
            rows[index, : len(route)] = route
            places[route] = index * self.shape[1] + np.arange(len(route))
        self.rows, self.places = backend.upload(rows.flatten()), backend.upload(places)

    def holds(self, x: Tensor) -> bool:
        return x.dim() == 3 and x.shape[:2] == self.shape

    def spread(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [routes, length, ...]"""
        return x.index_select(0, self.rows).unflatten(0, self.shape)

    def collect(self, x: Tensor) -> Tensor:
        """The other way. A row has the same value on every route through it, so any one will do."""
        return x.flatten(0, 1).index_select(0, self.places)
