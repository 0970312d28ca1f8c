"""The loss and gradient of one whole batch, however it is divided over processes and packs.

Learned tokens are counted over the whole step before anything is computed, so each pack's gradient has its final
weight, and the parts simply add up.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from qlora_kit.data.corpus import Corpus
from qlora_kit.model.device import to_device
from qlora_kit.model.plan import Plan
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.packing import Example, Pack, build_pack, divide

IDLE = build_pack([Example(np.zeros(2, np.int32), np.array([False, True]))])


class Stepper:
    def __init__(self, scorer: Scorer, plan: Plan, gradient: Tensor, ranks: PartialState, in_lockstep: bool = False):
        """With a sharded base, every process must make the same passes: each gathers weights from all the others."""
        self.scorer, self.plan, self.gradient, self.ranks, self.in_lockstep = scorer, plan, gradient, ranks, in_lockstep

    def backward(self, examples: Sequence[Example], scale: float = 1) -> Tensor:
        """Leave `scale` times the batch's gradient in `gradient`, and return the mean loss, still on the device."""
        count = sum(len(example.targets) for example in examples)

        def compute(pack: Pack, thrift: Thrift) -> Tensor:
            weights = np.bincount(pack.pair) * (pack is not IDLE) / count
            logprobs = self.scorer.backward(pack, weights * scale, thrift, dropout=not self.plan.share)
            return -logprobs @ to_device(weights.astype(np.float32), logprobs.device)

        self.gradient.zero_()
        while (loss := self._total(examples, compute)) is None:
            self.gradient.zero_()  # the pass that failed may have added part of its gradient
        self.sum_over_ranks(self.gradient)
        return self.sum_over_ranks(loss)

    def validate(self, corpus: Corpus) -> float:
        def compute(pack: Pack, thrift: Thrift) -> Tensor:
            total = sum(logprobs.sum(dtype=float) for logprobs, _ in self.scorer.score(pack, thrift))
            return torch.tensor(0 if pack is IDLE else -total)

        total, count = 0.0, 0
        for examples in corpus.chunks(512):
            while (loss := self._total(examples, compute)) is None:
                pass
            total += self.sum_over_ranks(loss).item()
            count += sum(len(example.targets) for example in examples)
        return total / count

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks.num_processes > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def _total(self, examples: Sequence[Example], compute: Callable[[Pack, Thrift], Tensor]) -> Tensor | None:
        """The sum over this process's packs. None if memory ran out, after which the plan makes smaller ones."""
        total = torch.zeros((), device=self.scorer.device)
        for attempt in self._passes(examples, compute):
            if (part := attempt()) is None:
                return None
            total += part
        return total

    def _passes(
        self, examples: Sequence[Example], compute: Callable[[Pack, Thrift], Tensor]
    ) -> Iterator[Callable[[], Tensor | None]]:
        shares = [[examples[i] for i in share] for share in divide(examples, self.ranks.num_processes, self.plan.share)]
        if not self.in_lockstep:
            for _, pack in self.plan.packs(shares[self.ranks.process_index]):
                yield partial(self.plan.attempt, pack, compute)
            return
        for turn in zip_longest(*([pack for _, pack in self.plan.packs(share)] for share in shares), fillvalue=IDLE):
            thrift = max(self.plan.thrift(pack.size) for pack in turn)
            yield partial(compute, turn[self.ranks.process_index], thrift)
