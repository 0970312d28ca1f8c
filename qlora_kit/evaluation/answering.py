"""A file in a shape of training as a task: the loss on it, and for conversations, how good the model's answers are."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from qlora_kit.data.corpus import Corpus
from qlora_kit.evaluation.measures import Judge, Metric, judge_for
from qlora_kit.evaluation.measures.labels import Classes
from qlora_kit.evaluation.measures.texts import without_reasoning
from qlora_kit.evaluation.questions import Question
from qlora_kit.evaluation.results import Measure, TaskResult, perplexity
from qlora_kit.evaluation.scoring import answers
from qlora_kit.models import LoadedModel

FEWEST_TOKENS = 64  # that an answer may take by default; or twice the longest reference


class Answers:
    def __init__(self, corpus: Corpus, questions: Sequence[Question], metric: Metric, max_new_tokens: int | None):
        self.corpus, self.judge = corpus, judge_for(questions, metric) if questions else None
        lengths = [2 * len(question.example.targets) for question in (self.judge.questions if self.judge else ())]
        self.most_tokens = max_new_tokens or max([FEWEST_TOKENS, *lengths])

    def __call__(self, model: LoadedModel) -> TaskResult:
        items = [self.corpus.item(index) for index in range(len(self.corpus))]
        references = [question.example for question in self.judge.questions] if self.judge else []
        scores = iter(model.engine.score([example for item in items for example in item] + references))
        examples: list[dict[str, Any]] = []
        for index, item in enumerate(items):
            logprobs = np.concatenate([logprobs for logprobs, _ in islice(scores, len(item))])
            examples.append(
                {"row": self.corpus.where(index)[1], "tokens": len(logprobs), "loss": -logprobs.mean().item()}
            )
        tokens = np.array([example["tokens"] for example in examples])
        loss = Measure.of([example["loss"] for example in examples] * tokens, tokens)
        losses: dict[str, Measure | float] = {"loss": loss, "perplexity": perplexity(loss.mean)}
        if not self.judge:
            longest = self.corpus.items["longest"].max()
            return TaskResult(losses, examples, f"raw text, in windows of up to {longest:,} tokens")

        result = _judged(self.judge, self._written(model, self.judge, [bool(is_top.all()) for _, is_top in scores]))
        of_rows = {self.corpus.where(index): example for index, example in enumerate(examples)}
        for question, example in zip(self.judge.questions, result.examples, strict=True):
            example |= of_rows[question.file, question.number]
        result.measures |= losses
        return result

    def _written(self, model: LoadedModel, judge: Judge, is_likeliest: list[bool]) -> list[tuple[str, bool]]:
        """With whether each was cut. If each token of a reference is the likeliest, greedy decoding need not run."""
        written = [(question.reference, False) for question in judge.questions]
        unknown = [
            index
            for index, question in enumerate(judge.questions)
            if not (is_likeliest[index] and len(question.example.targets) <= self.most_tokens)
        ]
        prompts = [judge.questions[index].prompt_ids for index in unknown]
        for index, outcome in zip(unknown, answers(model, prompts, self.most_tokens), strict=True):
            written[index] = outcome
        return written


def _judged(judge: Judge, written: list[tuple[str, bool]]) -> TaskResult:
    given = [without_reasoning(answer) for answer, _ in written]
    wanted = [without_reasoning(question.reference) for question in judge.questions]
    examples, values = [], dict[str, list[float]]()
    for question, (answer, is_cut), got, reference in zip(judge.questions, written, given, wanted, strict=True):
        scores = judge.score(got, reference, question)
        if is_cut and judge.name == "number":  # the last number so far is not the final one
            scores["acc"] = False
        for name, value in scores.items():
            values.setdefault(name, []).append(value)
        said = {"prompt": question.asked, "expected": question.reference, "answer": answer, "is_cut": is_cut}
        examples.append({"row": question.number, "id": question.id, **said, **scores})
    names = sorted(values, key=lambda name: name != "acc")
    result = TaskResult({name: Measure.of(values[name]) for name in names}, examples, "the chat template")
    result.metric, result.judged_by = judge.name, judge.description
    if judge.has_classes:
        result.classes = Classes.of(given, wanted)
        result.measures["macro_f1"] = result.classes.macro_f1
    return result
