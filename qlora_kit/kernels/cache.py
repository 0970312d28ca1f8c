"""Attention for generation: new tokens against the keys and values of earlier ones.

Each sequence has a slot. What they all start with, the stem, is stored once, and is read in one product for all of
them. Stored tensors are [slots, key heads, tokens, width].
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qlora_kit.backend import Backend
from qlora_kit.kernels.weighing import Reach, Weighing

GROWTH = 1.5


class Cache:
    def __init__(self, backend: Backend, slots: int, most_tokens: int, stem: "Cache | None" = None):
        self.backend, self.most_tokens, self.stem = backend, most_tokens, stem
        self.shared = int(stem.lengths[0]) if stem else 0
        self.lengths: np.ndarray = np.zeros(slots, np.int64)  # without the stem
        self.stored: list[Tensor] = []  # keys and then values, of each attention in the order that they run

    def at(self, index: int, like: Tensor, tokens: int) -> Tensor:
        """With room for so many. It grows as needed, since most answers are far shorter than they may be."""
        if index == len(self.stored):
            shape = len(self.lengths), like.shape[1], 0, like.shape[2]
            self.stored.append(like.new_zeros(shape, dtype=self.backend.cache_dtype(like.dtype)))
        if (size := self.stored[index].shape[2]) < tokens:
            more = min(self.most_tokens, int(GROWTH * tokens)) - size
            self.stored[index] = functional.pad(self.stored[index], (0, 0, 0, more))
        return self.stored[index]

    def move(self, source: int, target: int) -> None:
        """The source is empty afterwards."""
        length = self.lengths[target] = self.lengths[source]
        self.lengths[source] = 0
        for tensor in self.stored if source != target else ():
            tensor[target, :, :length] = tensor[source, :, :length]


class CachedAttention:
    """For one pass, which adds `counts` tokens to the slots from `first` on. Its rows are theirs, slot by slot."""

    def __init__(self, cache: Cache, first: int, counts: np.ndarray):
        self.cache, self.backend, self.slots = cache, cache.backend, slice(first, first + len(counts))
        self.before = cache.lengths[self.slots].copy()
        cache.lengths[self.slots] += counts
        self.tokens, self.steps = int(cache.lengths[self.slots].max()), int(counts.max())
        owners, steps = np.nonzero(np.arange(self.steps) < counts[:, None])
        places = self.before[owners] + steps
        self.positions = cache.shared + places
        self.owners, self.row_steps, self.places = map(self.backend.upload, (owners, steps, places))
        self.biases: dict[Reach, Tensor] = {}
        self.calls = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor:
        index, self.calls = 2 * self.calls, self.calls + 1
        keys, values = self._add(index, k), self._add(index + 1, v)
        stem_keys, stem_values = self.cache.stem.stored[index : index + 2] if self.cache.stem else (None, None)
        slots, key_heads = keys.shape[:2]

        # The query heads that share a key head are folded into the steps: [slots, key heads, steps x group, width].
        padded = keys.new_zeros(slots, key_heads, self.steps, q.shape[1] // key_heads, q.shape[2])
        padded[self.owners, :, self.row_steps] = q.unflatten(1, (key_heads, -1)).to(keys.dtype)
        queries = padded.flatten(2, 3)
        with self.backend.reading_factors_as(q.dtype):
            scores = self._product(queries, keys.mT)
            if stem_keys is not None:
                scores = torch.cat([self._product(queries, stem_keys.mT), scores], -1)
            weights = self._weights(scores.unflatten(2, (self.steps, -1)), weighing)
            weights = weights.flatten(2, 3).to(values.dtype)
            y = self._product(weights[..., self.cache.shared :], values)
            if stem_values is not None:
                y += self._product(weights[..., : self.cache.shared], stem_values)
        return y.unflatten(2, (self.steps, -1))[self.owners, :, self.row_steps].flatten(1, 2).to(q.dtype)

    def _add(self, index: int, new: Tensor) -> Tensor:
        stored = self.cache.at(index, new, self.tokens)[self.slots, :, : self.tokens]
        stored[self.owners, :, self.places] = new.to(stored.dtype)
        return stored

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        """In float32. If b is the stem's, all the slots' rows go through one product for each head."""
        if len(a) == len(b):
            return self.backend.float_product(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2])
        together = self.backend.float_product(a.transpose(0, 1).flatten(1, 2), b[0])
        return together.unflatten(1, (len(a), -1)).transpose(0, 1)

    def _weights(self, scores: Tensor, weighing: Weighing) -> Tensor:
        """Of [slots, key heads, steps, group, keys]."""
        scale, _, cap, sinks = weighing
        scores.mul_(scale)
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        scores += self._bias(weighing.reach)
        if sinks is None:
            return torch.softmax(scores, -1)
        share = torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(scores.shape[1], 1, -1, 1))
        return torch.softmax(scores, -1).mul_(share)

    def _bias(self, reach: Reach) -> Tensor:
        if reach not in self.biases:
            queries = self.cache.shared + (self.before[:, None] + np.arange(self.steps))[..., None]
            keys = np.arange(self.cache.shared + self.tokens)
            sees = (keys <= queries) & reach.covers(queries, keys)
            bias = np.where(sees, np.float32(0), np.float32(-np.inf))
            self.biases[reach] = self.backend.upload(bias[:, None, :, None])
        return self.biases[reach]
