"""Examples, and the packs that they are computed in.

A pack is a flat run of tokens without padding: a forest in depth-first order. Examples that start with the same
tokens share those nodes. For the examples `a b c`, `a b d` and `e f`:

    row          0  1  2  3  4  5
    token        a  b  c  d  e  f
    position     0  1  2  2  0  1      a token's depth
    subtree_end  4  4  3  4  6  6      row i attends to row j when j <= i < subtree_end[j]
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Example:
    ids: np.ndarray  # int32
    learned: np.ndarray  # bool; never the first token, which nothing predicts
    seed: int = 0  # of its dropout masks, which therefore don't depend on the pack that it lands in
    is_preferred: bool = True  # false for a rejected answer, or one that is labelled as bad

    @cached_property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.learned)

    @cached_property
    def inputs(self) -> np.ndarray:
        """The tokens that must be computed: all before the last learned one."""
        return self.ids[: self.targets[-1]]


@dataclass(frozen=True, eq=False)
class Group:
    """Examples whose losses depend on each other, such as two answers to one prompt. They always share a pack."""

    examples: Sequence[Example]

    @cached_property
    def stem(self) -> np.ndarray:
        """The inputs that they all start with."""
        first, *others = (example.inputs for example in self.examples)
        return first[: min((_common_start(first, other) for other in others), default=len(first))]

    @property
    def longest(self) -> int:
        return max(len(example.ids) for example in self.examples)


def each_alone(examples: Iterable[Example]) -> list[Group]:
    return [Group([example]) for example in examples]


def examples_in(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group.examples]


class Size(NamedTuple):
    """What a pack's memory and the shapes of its tensors depend on. The plan fills it with arrays, for many packs."""

    rows: Any
    scored: Any  # pairs of a row and a next token
    examples: Any
    tokens: Any  # of all the examples, as if they shared nothing
    longest: Any

    @staticmethod
    def of_one(rows: int) -> "Size":
        """One example, all of which is learned."""
        return Size(rows, rows, 1, rows, rows)


@dataclass(frozen=True, eq=False)
class Pack:
    examples: Sequence[Example]
    tokens: np.ndarray
    positions: np.ndarray
    subtree_end: np.ndarray
    seeds: np.ndarray  # per row, its example's
    rows: np.ndarray  # with `wanted`: the distinct (row, next token) pairs to score, in row order
    wanted: np.ndarray
    pair: np.ndarray  # for each learned token of each example in turn, its index in `rows`
    padding: int = 0  # rows at the end that belong to no example

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def size(self) -> Size:
        size = _size(self.examples, len(self))
        return size._replace(scored=len(self.rows), tokens=size.tokens + self.padding)

    @cached_property
    def routes(self) -> list[np.ndarray]:
        """The rows from a root to each leaf, but for the padding."""
        real = len(self) - self.padding
        starts = np.flatnonzero(np.diff(self.positions[:real], prepend=real) != 1)
        routes, path = [], np.empty(0, np.int64)
        for start, end in pairwise([*starts, real]):
            path = np.concatenate([path[: self.positions[start]], np.arange(start, end)])
            routes.append(path)
        return routes

    def per_example(self, values: np.ndarray) -> list[np.ndarray]:
        """Values given per pair, as an array for each example with one for each of its learned tokens."""
        return np.split(values[self.pair], np.cumsum([len(example.targets) for example in self.examples[:-1]]))


def depth_first(sequences: Sequence[np.ndarray], share: bool = True) -> tuple[list[int], np.ndarray]:
    """The order that puts equal prefixes side by side, and how many tokens each shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = np.zeros(len(order), np.int64)
    for place in range(1, len(order) if share else 0):
        shared[place] = _common_start(sequences[order[place - 1]], sequences[order[place]])
    return order, shared


def _common_start(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return int(differs.argmax()) if differs.any() else size


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Of the start that two texts, or two lists, have alike."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: a[: last + 1] != b[: last + 1])


def build_pack(examples: Sequence[Example], share: bool = True) -> Pack:
    order, shared = depth_first([example.inputs for example in examples], share)
    size = sum(len(example.inputs) for example in examples) - int(shared.sum())
    tokens, positions, subtree_end, seeds = np.empty((4, size), np.int64)
    pairs = [np.empty(0, np.int64)] * len(examples)
    path, end = np.empty(0, np.int64), 0  # the rows of the latest example, from its root
    for index, depth in zip(order, shared, strict=True):
        example = examples[index]
        start, end = end, end + len(example.inputs) - depth
        tokens[start:end] = example.inputs[depth:]
        positions[start:end] = np.arange(depth, len(example.inputs))
        seeds[start:end] = example.seed
        path = np.concatenate([path[:depth], np.arange(start, end)])
        subtree_end[path] = end
        pairs[index] = path[example.targets - 1] << 32 | example.ids[example.targets]
    distinct, pair = np.unique(np.concatenate(pairs), return_inverse=True)
    return Pack(examples, tokens, positions, subtree_end, seeds, distinct >> 32, distinct & 0xFFFFFFFF, pair)


def padded(pack: Pack, rows: int, pairs: int) -> Pack:
    """The pack at a fixed size. Each added row is a tree of its own, and no example refers to an added pair."""
    tokens, positions, seeds = (np.pad(x, (0, rows - len(x))) for x in (pack.tokens, pack.positions, pack.seeds))
    ends = np.append(pack.subtree_end, np.arange(len(pack), rows) + 1)
    scored, wanted = (np.pad(x, (0, pairs - len(x))) for x in (pack.rows, pack.wanted))
    return Pack(
        pack.examples, tokens, positions, ends, seeds, scored, wanted, pack.pair, pack.padding + rows - len(pack)
    )


def split(groups: Sequence[Group], cost: Callable[[Size], np.ndarray], share: bool = True) -> list[list[int]]:
    """The cheapest division of the groups into packs, as lists of indices.

    `cost` prices packs by their size, and is infinite for those that don't fit; a group that fits nowhere gets a pack
    of its own. Packs are runs of the depth-first order, so a cut pays for computing one prefix again.
    """
    order, starts, ends = _extents(groups, share)
    own = Size(*np.array([_size(groups[index].examples, 0) for index in order]).T)
    best, first = np.zeros(len(order) + 1), np.zeros(len(order) + 1, np.int64)
    for last in range(len(order)):
        earliest = max(0, last - 1023)  # bounds the search on the thousands of examples of an evaluation
        backwards = np.arange(last, earliest - 1, -1)  # each pack that ends here has one more group than the last
        sizes = Size(
            rows=ends[last] - starts[backwards],
            scored=own.scored[backwards].cumsum(),
            examples=own.examples[backwards].cumsum(),
            tokens=own.tokens[backwards].cumsum(),
            longest=np.maximum.accumulate(own.longest[backwards]),
        )
        prices = cost(sizes)[::-1]
        prices[-1] = min(prices[-1], 1e9)
        totals = best[earliest : last + 1] + prices
        best[last + 1], first[last + 1] = totals.min(), earliest + totals.argmin()
    packs, end = [], len(order)
    while end:
        packs.append(order[first[end] : end])
        end = int(first[end])
    return packs[::-1]


def divide(groups: Sequence[Group], parts: int, share: bool = True) -> list[list[int]]:
    """Runs of the depth-first order, one for each process, with the most rows in any as few as can be."""
    order, starts, ends = _extents(groups, share)

    def edges(rows: int) -> list[int]:
        cuts = [0]
        for _ in range(parts):
            cuts.append(cuts[-1] if cuts[-1] == len(order) else bisect_right(ends, starts[cuts[-1]] + rows, cuts[-1]))
        return cuts

    cuts = edges(bisect_left(range(ends[-1] + 1), True, key=lambda rows: edges(rows)[-1] == len(order)))
    return [order[start:end] for start, end in pairwise(cuts)]


def _extents(groups: Sequence[Group], share: bool) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The depth-first order. A pack of its groups i to j has at most ends[j] - starts[i] rows."""
    order, shared = depth_first([group.stem for group in groups], share)
    rows = np.array([computed_rows(groups[index].examples, share) for index in order])
    ends = np.cumsum(rows - shared)
    return order, ends - rows, ends


def _size(examples: Sequence[Example], rows: int) -> Size:
    lengths = [len(example.inputs) for example in examples]
    return Size(rows, sum(len(example.targets) for example in examples), len(examples), sum(lengths), max(lengths))


def computed_rows(examples: Sequence[Example], share: bool = True) -> int:
    """The rows of one pack that held all the examples."""
    inputs = [example.inputs for example in examples]
    return sum(map(len, inputs)) - int(depth_first(inputs, share)[1].sum())
