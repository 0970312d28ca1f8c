"""A file of pairs, or of labelled answers, as a task: whether the model finds the good answers likelier."""

from itertools import islice
from typing import Any

import numpy as np

from qlora_kit.data.corpus import Corpus
from qlora_kit.errors import UserError
from qlora_kit.evaluation.results import Measure, TaskResult
from qlora_kit.models import LoadedModel


class Preferences:
    def __init__(self, corpus: Corpus):
        self.corpus, self.items = corpus, [corpus.item(index) for index in range(len(corpus))]
        if len({example.is_preferred for item in self.items for example in item}) < 2:
            raise UserError(f"{corpus.where(0)[0]}: the rows that are scored must have good answers and bad ones.")

    def __call__(self, model: LoadedModel) -> TaskResult:
        scores = iter(model.engine.score([example for item in self.items for example in item]))
        answers: list[dict[str, Any]] = []
        for index, item in enumerate(self.items):
            scored = list(zip(item, islice(scores, len(item)), strict=True))
            for side in (True, False):
                if own := [logprobs for example, (logprobs, _) in scored if example.is_preferred == side]:
                    figures = {"logprob": float(np.concatenate(own).sum(dtype=float)), "tokens": sum(map(len, own))}
                    answers.append({"row": self.corpus.where(index)[1], "preferred": side, **figures})
        return _of_labels(answers) if self.corpus.objective == "kto" else _of_pairs(answers[::2], answers[1::2])


def _of_pairs(chosen: list[dict[str, Any]], rejected: list[dict[str, Any]]) -> TaskResult:
    examples = [
        {
            "row": good["row"],
            "acc": good["logprob"] > bad["logprob"],
            "acc_norm": good["logprob"] / good["tokens"] > bad["logprob"] / bad["tokens"],
            "margin": good["logprob"] - bad["logprob"],
            "loglikelihoods": [good["logprob"], bad["logprob"]],
        }
        for good, bad in zip(chosen, rejected, strict=True)
    ]
    names = ("acc", "acc_norm", "margin")
    return TaskResult({n: Measure.of([e[n] for e in examples]) for n in names}, examples, "the chat template")


def _of_labels(answers: list[dict[str, Any]]) -> TaskResult:
    """Each answer against all those of the other kind, by its mean over tokens. It is the area under the ROC curve."""
    means = np.array([answer["logprob"] / answer["tokens"] for answer in answers])
    is_good = np.array([answer["preferred"] for answer in answers])
    good, bad = np.sort(means[is_good]), np.sort(means[~is_good])
    shares = np.where(is_good, bad.searchsorted(means) / len(bad), 1 - good.searchsorted(means, "right") / len(good))
    examples = [answer | {"acc": share} for answer, share in zip(answers, shares.tolist(), strict=True)]
    return TaskResult({"acc": Measure.of(shares)}, examples, "the chat template")
