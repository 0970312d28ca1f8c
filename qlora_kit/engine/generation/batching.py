"""Continuous batching: each answer has a slot in a cache, which goes to a waiting one as soon as it is done.

transformers' own has one flat attention over all of a batch's keys where there is no FlashAttention, and one random
state for the whole batch. It serves only some of the families that pack.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.engine.packed import PackedPath
from qlora_kit.kernels.cache import Cache, CachedAttention
from qlora_kit.packing import common_length

WORTH_A_STEM = 4096  # tokens that a group of prompts must save by a common start, to get batches of its own
SHORT = 256  # tokens, below which differences in length don't part a batch
REFILL_AT = 0.8  # of the slots in use. A pass for fewer new prompts would not pay.
SCORE_BYTES = 16  # a float32 score of attention, with its copies


def write(path: PackedPath, answers: Sequence[Answer], rule: Rule, room: int) -> None:
    """`room` is in bytes. Half is for the cache, and half for a pass."""
    for related in _by_start(answers):
        stem, start = None, _common_start(related) if len(related) > 1 else []
        for batch in _by_length(related, len(start)):
            batcher = _Batcher(path, batch, len(start), room)
            if start and not stem:
                stem = batcher.stem_of(start)
            batcher.run(rule, stem)


def _common_start(answers: Sequence[Answer]) -> list[int]:
    """Each must keep a token of its own, to get logits from."""
    starts = [answer.prompt[:-1] for answer in answers]
    return starts[0][: common_length(min(starts), max(starts))]


def _by_start(answers: Sequence[Answer]) -> Iterator[list[Answer]]:
    """All together, but for any that share much more among themselves, such as one of several system prompts."""
    shared, branches, rest = len(_common_start(answers)), defaultdict(list), set(answers)
    for answer in answers:
        branches[answer.prompt[shared]].append(answer)
    for branch in branches.values():
        if len(branches) > 1 and (len(branch) - 1) * (len(_common_start(branch)) - shared) > WORTH_A_STEM:
            yield from _by_start(branch)
            rest -= set(branch)
    if rest:
        yield [answer for answer in answers if answer in rest]


def _by_length(answers: Sequence[Answer], shared: int) -> list[list[Answer]]:
    """Attention reads every slot as far as the longest, so prompts of very different lengths stay apart."""
    batches = defaultdict(list)
    for answer in answers:
        batches[((len(answer.prompt) - shared) // SHORT).bit_length()].append(answer)
    return list(batches.values())


class _Batcher:
    def __init__(self, path: PackedPath, answers: list[Answer], shared: int, room: int):
        self.path, self.backend, self.shared = path, path.backend, shared
        self.waiting = deque(answers)
        self.active: list[Answer] = []  # in the order of their slots
        longest, heads = max(answer.longest for answer in answers), path.anatomy.heads
        self.own_tokens = longest - shared

        itemsize = self.backend.cache_dtype(path.base.dtype).itemsize
        of_token = itemsize * len(path.layers) * max(h.keys * (h.width + h.value_width) for h in heads)
        of_row = path.footprint().of_generating() + SCORE_BYTES * longest * max(h.queries for h in heads)
        self.rows = int(np.clip(room // 2 // of_row, 1, self.backend.slice_rows))  # in a pass
        fitting = (room // 2 - shared * of_token) // (self.own_tokens * of_token)
        self.slots = max(1, min(fitting, self.rows, self.backend.answers_together, len(answers)))

    def stem_of(self, start: list[int]) -> Cache:
        stem = Cache(self.backend, 1, len(start))
        for first in range(0, len(start), self.rows):
            self._pass(stem, 0, [start[first : first + self.rows]])
        return stem

    def run(self, rule: Rule, stem: Cache | None) -> None:
        cache = Cache(self.backend, self.slots, self.own_tokens, stem)
        while self.waiting or self.active:
            if len(self.active) <= REFILL_AT * self.slots:
                while self.waiting and len(self.active) < self.slots:
                    first = len(self.active)
                    logits = self._admit(cache)
                    rule.extend(self.active[first:], logits)
                    self._retire(cache)
            if self.active:
                rule.extend(self.active, self._pass(cache, 0, [answer.ids[-1:] for answer in self.active]))
                self._retire(cache)

    def _admit(self, cache: Cache) -> Tensor:
        """As many prompts as one pass holds, or one long prompt in several passes."""
        first, prompts = len(self.active), list[list[int]]()
        while self.waiting and len(self.active) < self.slots:
            prompt = self.waiting[0].so_far[self.shared :]
            if prompts and (len(prompts) + 1) * max(map(len, [prompt, *prompts])) > self.rows:
                break
            prompts.append(prompt)
            self.active.append(self.waiting.popleft())
        for start in range(0, max(map(len, prompts)), self.rows):
            logits = self._pass(cache, first, [prompt[start : start + self.rows] for prompt in prompts])
        return logits

    def _pass(self, cache: Cache, first: int, tokens: list[list[int]]) -> Tensor:
        """More tokens for the slots from `first` on. Gives each one's logits for the token after those."""
        counts = np.array([len(ids) for ids in tokens])
        attend = CachedAttention(cache, first, counts)
        return self.path.next_logits(np.concatenate(tokens), attend.positions, counts.cumsum() - 1, attend)

    def _retire(self, cache: Cache) -> None:
        """The last slot moves into each one that is done, so that those in use stay side by side."""
        for slot in reversed(range(len(self.active))):
            if self.active[slot].is_done:
                cache.move(len(self.active) - 1, slot)
                self.active[slot] = self.active[-1]
                self.active.pop()
