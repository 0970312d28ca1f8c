"""The engine: give it examples, and it picks the path, makes the packs, and starts again if memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qlora_kit.backend import MiB, is_out_of_memory, release_memory
from qlora_kit.console import progress, say, size
from qlora_kit.engine import graphs
from qlora_kit.engine.anatomy import anatomy_of
from qlora_kit.engine.generation import batching, plain
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.engine.generation.dense import decompressed
from qlora_kit.engine.memory.budget import Budget, TrainingBudget
from qlora_kit.engine.memory.planner import Planner
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.engine.objective import Objective
from qlora_kit.engine.packed import PackedPath, rope_limit
from qlora_kit.engine.paths import Path, Scores
from qlora_kit.engine.probe import Choice, choose_path
from qlora_kit.errors import UserError
from qlora_kit.kernels.trial import falling_back
from qlora_kit.packing import Example, Group, Pack, Size, build_pack, divide, each_alone, examples_in
from qlora_kit.ranks import Ranks
from qlora_kit.weights.base import Base

# What a pack adds to a total. It is given its examples' places among all, which are none if it only keeps in step.
Compute = Callable[[Pack, np.ndarray, Recomputation], Tensor]

SHORT_PROMPT = 2048  # tokens, which fit in memory all at once
SHARE_TO_GENERATE = 0.7  # of the memory that is free once the weights are decompressed


class Engine:
    def __init__(self, model: nn.Module, base: Base, tokenizer: Any, budget: Budget, ranks: Ranks | None = None):
        self.model, self.base, self.tokenizer, self.budget = model, base, tokenizer, budget
        self.backend, self.ranks = base.backend, ranks or Ranks()
        self.graphs: list[graphs.Recording] = []  # smallest first

    @cached_property
    def paths(self) -> Choice:
        choice = choose_path(self.model, self.base, self.tokenizer, self.budget)
        if self.ranks.in_lockstep:  # processes on different paths would gather weights in different orders
            differ = len(set(map(tuple, self.ranks.gather(choice.rejected)))) > 1
            if differ or self.budget.longest > choice.fast.longest:
                choice.fast = choice.stock
        return choice

    @cached_property
    def planner(self) -> Planner:
        fast = self.paths.fast
        costliest = self.paths.stock if self.budget.longest > fast.longest else fast
        planner = self.budget.planner(costliest.footprint(), fast.longest)
        planner.set_room(min(self.ranks.gather(planner.room)))
        return planner

    def path_for(self, pack: Pack) -> Path:
        longest = max(len(example.ids) for example in pack.examples)
        return self.paths.fast if longest <= self.paths.fast.longest else self.paths.stock

    # Scoring

    def score(self, examples: Sequence[Example]) -> list[Scores]:
        return self.map("Scoring", examples, lambda pack, recomputation: self.path_for(pack).score(pack, recomputation))

    def map[T](
        self, what: str, examples: Sequence[Example], compute: Callable[[Pack, Recomputation], list[T]]
    ) -> list[T]:
        """A result for each example, from a function that gives one for each example of a pack."""
        results: dict[int, T] = {}
        with progress(what, "examples", total=len(examples)) as bar:
            while waiting := [index for index in range(len(examples)) if index not in results]:
                for places, pack in self.planner.packs(each_alone(examples[index] for index in waiting)):
                    done = self._attempt(pack, len(places), partial(compute, pack))
                    if done is None:
                        break
                    results.update(zip((waiting[place] for place in places), done, strict=True))
                    bar.update(len(done))
        return [results[index] for index in range(len(examples))]

    def logprobs(self, groups: Sequence[Group]) -> np.ndarray:
        """Each example's sum over its learned tokens, without gradients. The processes share the work."""
        count = len(examples_in(groups))

        def compute(pack: Pack, places: np.ndarray, recomputation: Recomputation) -> Tensor:
            sums, scores = np.zeros(count), self.path_for(pack).score(pack, recomputation)
            sums[places] = [logprobs.sum(dtype=float) for logprobs, _ in scores[: len(places)]]
            return self.backend.upload(sums)

        return self._over_all_ranks(groups, compute, lambda: self.backend.upload(np.zeros(count))).cpu().numpy()

    def add_up(self, groups: Sequence[Group], objective: Objective) -> Tensor:
        """The objective's figures without gradients, summed over the groups and not yet divided by their count."""
        return objective.add_up(torch.tensor(self.logprobs(groups)), torch.tensor(objective.terms(groups)))

    # Training

    def backward(self, groups: Sequence[Group], objective: Objective, gradient: Tensor, scale: float = 1) -> Tensor:
        """Leave `scale` times the step's gradient in `gradient`, of which the adapters' `grad` are views.

        Returns the objective's figures, still on the device.
        """
        count, terms, dropout = objective.count(groups), objective.terms(groups), not self.planner.share

        def start() -> Tensor:
            gradient.zero_()
            return torch.zeros(len(objective.figures), device=self.backend.device)

        def compute(pack: Pack, places: np.ndarray, recomputation: Recomputation) -> Tensor:
            path, graph = self.path_for(pack), None
            if path.can_record and not recomputation.layers:
                graph = next((graph for graph in self.graphs if graph.holds(pack)), None)
            work = path.work(pack, recomputation, dropout, graph.size if graph else None)
            inputs = path.upload(path.arrays_for_loss(work, terms[places], scale / count))
            return graph.replay(inputs) if graph else path.backward(work, objective, inputs)

        totals = self._over_all_ranks(groups, compute, start)
        self.ranks.add_up(gradient)
        return totals / count

    def record_graphs(self, objective: Objective, gradient: Tensor) -> None:
        """For the steps of the budget's run. `backward` must then be given the same objective and gradient."""
        assert isinstance(self.budget, TrainingBudget)
        path, planner = self.paths.fast, self.planner
        if not path.can_record or not (sizes := self.budget.graph_sizes(planner)):
            return

        def pass_over(size: Size, groups: list[Group], pack: Pack) -> graphs.Pass:
            work = path.work(pack, Recomputation(), not planner.share, size)
            inputs = path.upload(path.arrays_for_loss(work, objective.terms(groups), 1))
            return graphs.Pass(inputs, partial(path.backward, work, objective))

        with falling_back("CUDA graphs"):
            passes = ((size, pass_over(size, *a), pass_over(size, *b)) for size, (a, b, *_) in sizes.items())
            self.graphs = graphs.record(passes, gradient, self.base.dtype)
            planner.set_room(planner.room - planner.footprint.of_graphs(sizes))
        release_memory()

    def _over_all_ranks(self, groups: Sequence[Group], compute: Compute, start: Callable[[], Tensor]) -> Tensor:
        """If memory runs out, this process does its share again from the `start`, in smaller packs."""
        while True:
            total = start()
            for attempt in self._passes(groups, compute):
                if (part := attempt()) is None:
                    break
                total += part
            else:
                return self.ranks.add_up(total)

    def _passes(self, groups: Sequence[Group], compute: Compute) -> Iterator[Callable[[], Tensor | None]]:
        edges = np.cumsum([0, *(len(group.examples) for group in groups)])

        def packs_of(share: list[int]) -> Iterator[tuple[Pack, np.ndarray, int]]:
            for members, pack in self.planner.packs([groups[index] for index in share]):
                places = [np.arange(edges[share[member]], edges[share[member] + 1]) for member in members]
                yield pack, np.concatenate(places), len(members)

        shares = divide(groups, self.ranks.count, self.planner.share)
        if not self.ranks.in_lockstep:
            for pack, places, count in packs_of(shares[self.ranks.index]):
                yield partial(self._attempt, pack, count, partial(compute, pack, places))
            return
        shortest = min(groups, key=lambda group: group.longest)
        idle = build_pack(shortest.examples, share=False), np.arange(0), 1
        for turn in zip_longest(*map(packs_of, shares), fillvalue=idle):
            pack, places, _ = turn[self.ranks.index]
            yield partial(compute, pack, places, max(self.planner.recomputation(each.size) for each, _, _ in turn))

    def _attempt[T](self, pack: Pack, groups: int, compute: Callable[[Recomputation], T]) -> T | None:
        """None if memory ran out. The planner's room is then below what the pack was thought to need, for good."""
        planner = self.planner
        recomputation, needed = planner.recomputation(pack.size), planner.needs(pack.size)
        planner.most_needed = max(planner.most_needed, needed)
        try:
            return compute(recomputation)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        release_memory()  # only here has the traceback let go of the pass's tensors
        if recomputation.is_lean and groups == 1:
            raise UserError(
                f"Out of memory on one example of {pack.size.longest + 1:,} tokens, with every saving in use. "
                "Free the device's memory, or lower data.max_length."
            )
        planner.set_room(int(0.8 * min(planner.room, needed)))
        say(f"Out of memory on a pack of {len(pack):,} tokens. Going on with {size(planner.room)} for activations.")
        return None

    # Generating

    def ready_to_generate(self) -> AbstractContextManager[None]:
        """Around many calls of `generate`, so that what speeds them up is done once."""
        return decompressed(self.model, self.budget)

    @torch.no_grad()
    def generate(self, answers: Sequence[Answer], rule: Rule) -> None:
        """Writes each to its end. If memory runs out, those that aren't done go on in smaller batches."""
        is_first_use = "paths" not in vars(self)
        if len(answers) == 1 and len(answers[0].prompt) < SHORT_PROMPT and is_first_use:  # not worth the probe's time
            with self.ready_to_generate():
                return plain.write(self.model, answers, rule, 1, 0)
        room = self.planner.room
        with self.ready_to_generate():
            while unfinished := [answer for answer in answers if not answer.is_done]:
                room = min(room, int(SHARE_TO_GENERATE * self.backend.free_memory()))
                try:
                    self._write(unfinished, rule, room)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if (room := room // 2) < MiB:
                        raise UserError("Out of memory on a single answer. Free the device's memory.") from None
                    say(f"Out of memory while generating. Going on with {size(room)}.")

    def _write(self, answers: list[Answer], rule: Rule, room: int) -> None:
        path = self.paths.fast
        covered = [answer for answer in answers if answer.longest <= path.longest]
        if covered and isinstance(path, PackedPath) and path.can_generate:
            batching.write(path, covered, rule, room)
        if others := [answer for answer in answers if not answer.is_done]:
            tokens = self.planner.capacities[0] * room / self.planner.room / 8  # each layer keeps a cache
            together = int(np.clip(tokens / max(answer.longest for answer in others), 1, plain.MOST_PROMPTS))
            can_pad = min(together, len(others)) > 1 and self._ignores_padding
            plain.write(self.model, others, rule, together if can_pad else 1, rope_limit(self.base.text_config))

    @cached_property
    def _ignores_padding(self) -> bool:
        """A model that takes a token's row for its position may show that only far into a text."""
        return not anatomy_of(self.base).misfit and plain.ignores_padding(self.model, self.base.dtype)
