"""What training minimizes. docs/preferences.md gives each loss as a formula."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from qlora_kit.engine.objective import Objective
from qlora_kit.packing import Example, Group, each_alone, examples_in
from qlora_kit.training.reference import Reference

Items = Sequence[Sequence[Example]]  # the examples of each row, the preferred ones first

WITH_REFERENCE = ("dpo", "kto")
LEARNING_RATES = {"dpo": 1e-4, "kto": 1e-4, "orpo": 5e-4}  # unless the config gives one


def groups_for(objective: str, items: Items) -> list[Group]:
    if objective == "sft":
        return each_alone(example for item in items for example in item)
    if objective == "dpo":
        return [Group(item) for item in items]
    if objective == "orpo":
        return [Group([*item, _prompt_of(item[0])]) for item in items]
    # Each side of a pair stands alone. The second sides come last, so that neighbours are of different rows.
    firsts = [[e for e in item if e.is_preferred == item[0].is_preferred] for item in items]
    seconds = [[e for e in item if e.is_preferred != item[0].is_preferred] for item in items]
    return [Group(side) for side in firsts + seconds if side]


def _prompt_of(example: Example) -> Example:
    """In a pack it takes no rows of its own."""
    ids = example.ids[: max(2, example.targets[0])]
    return Example(ids, np.arange(len(ids)) > 0, example.seed)


class Supervised(Objective):
    """The negative log-probability, as a mean over all the learned tokens of a step."""

    def count(self, groups: Sequence[Group]) -> float:
        return sum(len(example.targets) for example in examples_in(groups))

    def terms(self, groups: Sequence[Group]) -> np.ndarray:
        return np.ones((len(examples_in(groups)), 1))

    def add_up(self, logprobs: Tensor, terms: Tensor) -> Tensor:
        return -(logprobs * terms[:, 0]).sum(0, keepdim=True)


class Preference(Objective):
    """A mean over groups. An answer can be several examples, if its template rewrites the turns before a tool call.

    An example's first term says whether it opens its group, and the others are the subclass's.
    """

    figures = ("loss", "margin", "accuracy")

    def count(self, groups: Sequence[Group]) -> float:
        return len(groups)

    def terms(self, groups: Sequence[Group]) -> np.ndarray:
        opens = [place == 0 for group in groups for place in range(len(group.examples))]
        return np.column_stack([opens, *self._terms(groups)]).astype(float)

    def add_up(self, logprobs: Tensor, terms: Tensor) -> Tensor:
        """Every example works out its group's figures, and only the first one's count."""
        opens, *own = terms.unbind(1)
        numbers = opens.cumsum(0)
        is_with = numbers[:, None] == numbers
        loss, margin, lead = self._figures(logprobs, is_with, *own)
        accuracy = (1 + lead.detach().sign()) / 2  # a tie counts as half
        return (torch.stack([loss, margin.detach(), accuracy]) * opens).sum(1)

    @abstractmethod
    def _terms(self, groups: Sequence[Group]) -> list[np.ndarray]: ...

    @abstractmethod
    def _figures(self, logprobs: Tensor, is_with: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the margin, and a number that is above zero if the model prefers what the data does."""


def _of_group(values: Tensor, is_with: Tensor) -> Tensor:
    """For each example, the sum over its group."""
    return (is_with * values).sum(1)


def _signs(groups: Sequence[Group]) -> np.ndarray:
    return np.array([1 if example.is_preferred else -1 for example in examples_in(groups)])


@dataclass
class Dpo(Preference):
    beta: float
    reference: Reference

    def _terms(self, groups: Sequence[Group]) -> list[np.ndarray]:
        return [_signs(groups), self.reference.logprobs(groups)]

    def _figures(self, logprobs: Tensor, is_with: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sign, reference = terms
        margin = self.beta * _of_group(sign * (logprobs - reference), is_with)
        return -logsigmoid(margin), margin, margin


@dataclass
class Kto(Preference):
    """Each answer is measured against a baseline: what training has done to answers that belong to other prompts."""

    beta: float
    reference: Reference
    max_length: int

    def _terms(self, groups: Sequence[Group]) -> list[np.ndarray]:
        mismatched = [self._mismatched(group, groups[place - 1]) for place, group in enumerate(groups)]
        # Together, they share their prompts.
        self.reference.logprobs([Group([*g.examples, other]) for g, other in zip(groups, mismatched, strict=True)])
        alone = each_alone(mismatched)
        baseline = max(0, np.mean(self.reference.engine.logprobs(alone) - self.reference.logprobs(alone)))
        signs, good = _signs(groups), sum(group.examples[0].is_preferred for group in groups)
        # The margin is the good answers' mean reward less the bad ones', however many there are of each.
        weights = len(groups) / np.where(signs > 0, good, len(groups) - good)
        return [signs, self.reference.logprobs(groups), np.full(len(signs), baseline), weights]

    def _mismatched(self, asking: Group, answering: Group) -> Example:
        one, other = asking.examples[0], answering.examples[0]
        prompt, answer = slice(one.targets[0]), slice(other.targets[0], None)
        ids = np.concatenate([one.ids[prompt], other.ids[answer]])
        learned = np.concatenate([one.learned[prompt], other.learned[answer]])
        return Example(ids[: self.max_length], learned[: self.max_length])

    def _figures(self, logprobs: Tensor, is_with: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sign, reference, baseline, weight = terms
        gain = _of_group(sign * (logprobs - reference), is_with)
        lead = self.beta * (gain - sign * baseline)
        return torch.sigmoid(-lead), self.beta * gain * weight, lead


@dataclass
class Orpo(Preference):
    """It needs no reference. As in its authors' code and TRL's, the supervised part learns the prompt too."""

    beta: float

    def _terms(self, groups: Sequence[Group]) -> list[np.ndarray]:
        chosen: list[float] = []
        rejected: list[float] = []
        is_learned: list[bool] = []
        for *answers, _ in (group.examples for group in groups):  # the last is the prompt
            for side, weights in ((True, chosen), (False, rejected)):
                tokens = sum(len(example.targets) for example in answers if example.is_preferred == side)
                weights += [(example.is_preferred == side) / tokens for example in answers] + [0]
            is_learned += [example.is_preferred for example in answers] + [True]
        learned_tokens = np.dot(is_learned, [len(example.targets) for example in examples_in(groups)])
        return [np.array(chosen), np.array(rejected), np.array(is_learned) * len(groups) / learned_tokens]

    def _figures(self, logprobs: Tensor, is_with: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen, rejected, supervised = (_of_group(logprobs * weight, is_with) for weight in terms)
        loss = -supervised - self.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        margin = self.beta * (chosen - rejected)
        return loss, margin, margin


def _log_odds(logprob: Tensor) -> Tensor:
    """Of the mean over an answer's tokens. A certainty, which padding has too, would have no finite odds."""
    return logprob - (-logprob.clamp(max=-1e-7).expm1()).log()
