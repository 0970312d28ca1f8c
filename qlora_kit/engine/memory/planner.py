"""The fastest way to compute some examples in the memory at hand: which share a pack, and what each recomputes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.packing import Group, Pack, Size, build_pack, examples_in, split

# What a pass takes longer with every layer recomputed, and when lean.
RECOMPUTING_ALL, LEAN = 1.4, 1.8
PADDING = 0.3  # of a row's time, since it takes no part in the linear layers


class Planner:
    """A pack's level is how many layers it recomputes. One more than all is lean, and two more doesn't fit."""

    def __init__(self, footprint: Footprint, room: int, packable: float, share: bool = True):
        """`room` is the bytes that a pass may take. A group with an example longer than `packable` goes alone."""
        self.footprint, self.packable, self.share = footprint, packable, share
        self.backend, self.layers = footprint.backend, len(footprint.layers)
        self.most_needed = 0  # by any pass so far
        self._slowdown = np.array([*np.linspace(1, RECOMPUTING_ALL, self.layers + 1), LEAN, np.inf])
        self._levels = range(self.layers + 2)
        self._held = np.array([footprint.held_in_attention(self._at_level(level, 1)) for level in self._levels])
        self.set_room(room)

    def set_room(self, room: int) -> None:
        self.room = room
        self.capacities = np.maximum.accumulate([self._capacity(level) for level in self._levels])

    def _capacity(self, level: int) -> int:
        """The rows of the longest example that fits."""

        def needed(rows: int) -> int:
            return self.footprint.bytes(Size.of_one(rows), self._at_level(level, rows))

        return bisect_right(range(1, 2**24), self.room, key=needed)

    @property
    def longest(self) -> int:
        """The most tokens that one example can have."""
        return int(self.capacities[-1]) + 1 if self.capacities[-1] else 0

    def recomputation(self, size: Size) -> Recomputation:
        """The least under which a pack fits, or else the most there is."""
        return self._at_level(int(self._level(self.footprint.with_padding(size))), size.rows)

    def needs(self, size: Size) -> int:
        return int(self.footprint.bytes(self.footprint.with_padding(size), self.recomputation(size)))

    def _level(self, size: Size) -> np.ndarray:
        """Many examples in few rows can need more for attention than one example of so many rows."""
        room_for_each_row = (self.room - self.footprint.attention_space(size)) / size.rows
        levels_that_hold_more = np.searchsorted(-self._held, -room_for_each_row)
        return np.maximum(self.capacities.searchsorted(size.rows), levels_that_hold_more)

    def _at_level(self, level: int, rows: int) -> Recomputation:
        if level <= self.layers:
            return Recomputation(level)
        return Recomputation(self.layers, slices=-(-rows // self.backend.slice_rows))

    def _cost(self, size: Size) -> np.ndarray:
        padded = self.footprint.with_padding(size)
        rows = size.rows + PADDING * (padded.rows - size.rows)
        sparsity = self.footprint.sparsity
        overhead = sparsity * self.backend.overhead_rows * (1 + (rows / (sparsity * self.backend.ample_rows)) ** 2)
        return (rows + overhead) * self._slowdown[self._level(padded)]

    def packs(self, groups: Sequence[Group]) -> Iterator[tuple[list[int], Pack]]:
        """Each with the indices of its groups."""
        packable = [index for index, group in enumerate(groups) if group.longest <= self.packable]
        for places in split([groups[index] for index in packable], self._cost, self.share) if packable else ():
            indices = [packable[place] for place in places]
            yield indices, build_pack(examples_in(groups[index] for index in indices), self.share)
        for index, group in enumerate(groups):
            if group.longest > self.packable:
                yield [index], build_pack(group.examples, share=False)
