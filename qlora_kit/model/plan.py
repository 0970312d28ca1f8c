"""The fastest way to compute some examples in the memory at hand: which share a pack, and what each recomputes."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from qlora_kit.console import say, size
from qlora_kit.errors import UserError
from qlora_kit.model.device import is_out_of_memory, release_memory
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Example, Pack, Size, build_pack, split

T = TypeVar("T")

# In rows: what a pass costs however small (decompression, launches); the pack size past which nothing is gained,
# unless a long prefix is shared; and the size of an MLP slice.
OVERHEAD = {"cpu": 140, "cuda": 1500}
AMPLE = {"cpu": 2048, "cuda": 16384}
SLICE = {"cpu": 512, "cuda": 2048}


class Plan:
    def __init__(self, footprint: Footprint, budget: int, packable: float, share: bool = True):
        """`budget` is the bytes that a pass may take. An example longer than `packable` goes alone."""
        self.footprint, self.packable, self.share = footprint, packable, share
        self.kind = footprint.device.type
        self.most_needed = 0  # by any pass so far
        self.slowdown = np.array([*(1 + 0.4 * n / footprint.layers for n in range(footprint.layers + 1)), 1.8, np.inf])
        self.set_budget(budget)

    def set_budget(self, budget: int) -> None:
        def capacity(level: int) -> int:
            def needed(rows: int) -> int:
                return self.footprint.bytes(Size.of_one(rows), self._thrift(level, rows))

            return bisect_right(range(1, 2**24), budget, key=needed)

        self.budget, levels = budget, range(self.footprint.layers + 2)
        self.capacities = np.maximum.accumulate([capacity(level) for level in levels])
        self._held = np.array([self.footprint.held_in_attention(self._thrift(level, 1)) for level in levels])

    @property
    def longest(self) -> int:
        """The most tokens that one example can have."""
        return int(self.capacities[-1]) + 1 if self.capacities[-1] else 0

    def thrift(self, size: Size) -> Thrift:
        """The least recomputation under which a pack fits, or else the most there is."""
        return self._thrift(int(self._level(size)), size.rows)

    def _level(self, size: Size) -> np.ndarray:
        """How many layers are recomputed. One more than all is lean, and two more doesn't fit."""
        room_in_attention = (self.budget - self.footprint.attention_space(size)) / size.rows
        too_large = np.searchsorted(-self._held, -room_in_attention)  # so many levels hold more than there is room for
        return np.maximum(self.capacities.searchsorted(size.rows), too_large)

    def _thrift(self, level: int, rows: int) -> Thrift:
        layers = self.footprint.layers
        return Thrift(min(level, layers), 0 if level <= layers else -(-rows // SLICE[self.kind]))

    def cost(self, size: Size) -> np.ndarray:
        overhead = OVERHEAD[self.kind] * (1 + (size.rows / AMPLE[self.kind]) ** 2)
        return (size.rows + overhead) * self.slowdown[self._level(size)]

    def groups(self, examples: Sequence[Example]) -> list[list[int]]:
        alone = [index for index, example in enumerate(examples) if len(example.ids) > self.packable]
        rest = [index for index, example in enumerate(examples) if len(example.ids) <= self.packable]
        packed = split([examples[index] for index in rest], self.cost, self.share) if rest else []
        return [[rest[place] for place in group] for group in packed] + [[index] for index in alone]

    def packs(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Pack]]:
        for group in self.groups(examples):
            yield group, build_pack([examples[index] for index in group], self.share)

    def attempt(self, pack: Pack, compute: Callable[[Pack, Thrift], T]) -> T | None:
        """None if memory ran out. The budget is then below what the pack was thought to need, for good."""
        thrift = self.thrift(pack.size)
        self.most_needed = max(self.most_needed, self.footprint.bytes(pack.size, thrift))
        try:
            return compute(pack, thrift)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        release_memory()  # only here has the traceback let go of the pass's tensors
        if thrift.lean and len(pack.examples) == 1:
            raise UserError(
                f"Out of memory on one example of {len(pack.examples[0].ids):,} tokens, with every saving in use. "
                "Free the device's memory, or lower data.max_length."
            )
        self.set_budget(int(0.8 * min(self.budget, self.footprint.bytes(pack.size, thrift))))
        say(f"Out of memory on a pack of {len(pack):,} tokens. Going on with {size(self.budget)} for activations.")
        return None

    def map(self, examples: Sequence[Example], compute: Callable[[Pack, Thrift], Sequence[T]]) -> list[T]:
        """A result for each example, from a function that gives one for each example of a pack."""
        results: dict[int, T] = {}
        while waiting := [index for index in range(len(examples)) if index not in results]:
            for group, pack in self.packs([examples[index] for index in waiting]):
                done = self.attempt(pack, compute)
                if done is None:
                    break
                results.update(zip((waiting[place] for place in group), done, strict=True))
        return [results[index] for index in range(len(examples))]
