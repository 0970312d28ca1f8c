"""An answer as it grows, and the rule that picks its next token and ends it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor


@dataclass(eq=False)
class Answer:
    prompt: list[int]
    most_tokens: int
    seed: int = 0  # of its own random numbers, so that a sample doesn't depend on the batch
    ids: list[int] = field(default_factory=list)  # without the stop token
    has_ended: bool = False  # by itself

    @property
    def is_cut(self) -> bool:
        return not self.has_ended and len(self.ids) >= self.most_tokens

    @property
    def is_done(self) -> bool:
        return self.has_ended or self.is_cut

    @property
    def so_far(self) -> list[int]:
        return self.prompt + self.ids

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.most_tokens

    @cached_property
    def random(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


@dataclass
class Rule:
    """At temperature 0 it is greedy, whatever the model's defaults."""

    stop_ids: list[int]
    temperature: float = 0
    on_token: Callable[[Answer], None] = lambda answer: None  # after each, also the stop token. It may end the answer.

    def extend(self, answers: Sequence[Answer], logits: Tensor) -> None:
        """By one token each. `logits` has a row for each answer."""
        if self.temperature:  # the largest logit after adding Gumbel noise is a sample of the softmax
            noise = [torch.empty(logits.shape[1]).exponential_(generator=answer.random) for answer in answers]
            logits = logits.float() - self.temperature * torch.stack(noise).to(logits.device).log()
        for answer, token in zip(answers, logits.argmax(-1).tolist(), strict=True):
            if token in self.stop_ids:
                answer.has_ended = True
            else:
                answer.ids.append(token)
            self.on_token(answer)
