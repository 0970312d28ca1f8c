"""Tasks that are the user's own files. The columns say which kind."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from qlora_kit.data.reading.sources import Part, open_source
from qlora_kit.data.rows.values import as_text, column_name, structured
from qlora_kit.errors import UserError
from qlora_kit.evaluation.answering import Answers
from qlora_kit.evaluation.measures import Metric
from qlora_kit.evaluation.preferences import Preferences
from qlora_kit.evaluation.reading import HowToRead, headers_of
from qlora_kit.evaluation.results import Measure, TaskResult, perplexity
from qlora_kit.evaluation.scoring import loglikelihoods
from qlora_kit.models import LoadedModel, ModelSource

Task = Callable[[LoadedModel], TaskResult]
Choosing = tuple[str, list[str], int]  # query, choices, and the index of the right one


@dataclass
class HowToScore:
    shots: int | None = None
    metric: Metric = None
    max_new_tokens: int | None = None


def file_task(path: str, model: ModelSource, how: HowToRead, scoring: HowToScore) -> Task:
    """All of the file is checked here, before any weights load."""
    if not how.columns and _are_of_questions(headers_of(how.source(path), _question_columns)):
        parts = open_source(how.source(path), _question_columns, is_training=False)
        return Choices([question for part in parts for question in _questions(part)], scoring.shots or 0, how.limit)
    if scoring.shots:
        raise UserError(f"{path}: --shots is for multiple-choice files and harness tasks.")
    corpus = how.corpus(path, model, objective="auto")
    if corpus.objective != "sft" and not scoring.metric:
        return Preferences(corpus)
    if corpus.objective != "sft":  # a metric judges written answers, against the good ones
        corpus = how.corpus(path, model)
    questions = how.questions(path, model, corpus)
    if scoring.metric and not questions:
        raise UserError(f"{path} is plain text, so it has no answers for a metric to judge.")
    return Answers(corpus, questions, scoring.metric, scoring.max_new_tokens)


def _are_of_questions(headers: list[str]) -> bool:
    names = set(map(column_name, headers))
    return {"query", "choices"} <= names or {"context", "continuation"} <= names


def _question_columns(headers: list[str]) -> int:
    if not _are_of_questions(headers):
        raise UserError("they are not the columns of questions.")
    return 2


def _questions(part: Part) -> list[Choosing]:
    questions = []
    for number, (_, row) in enumerate(part.rows(), 1):
        try:
            questions.append(_question({column_name(key): row[key] for key in row} if isinstance(row, dict) else {}))
        except UserError as error:
            raise UserError(f"{part.name}, row {number}: {error}") from None
    return questions


def _question(row: dict[str, Any]) -> Choosing:
    if "continuation" in row:
        row = {"query": row.get("context"), "choices": [row["continuation"]], "gold": 0}
    query, choices, gold = row.get("query"), structured(row.get("choices"), "`choices`"), row.get("gold")
    if not (isinstance(query, str) and isinstance(choices, list) and all(map(as_text, choices))):
        raise UserError("it needs a text `query` and a list of texts as `choices`.")
    if not (str(gold).isdecimal() and int(str(gold)) < len(choices)):
        raise UserError(f"`gold` must index the choices from 0; got {gold!r}.")
    return query, list(map(as_text, choices)), int(str(gold))


def _spaced(query: str, choice: str) -> tuple[str, str]:
    """One space joins them, whether the file has it on one side, on both or on neither."""
    return query.rstrip(" "), choice if choice[0].isspace() else f" {choice}"


class Choices:
    """Which choice is likeliest after its query. With one choice, whether greedy decoding would write it."""

    def __init__(self, questions: list[Choosing], shots: int, limit: int | None):
        if shots >= len(questions):
            raise UserError(f"{shots} shots leave none of the {len(questions)} questions to score.")
        self.shots, self.questions = shots, questions[shots:][:limit]
        self.opening = "".join(
            "".join(_spaced(query, choices[gold])) + "\n\n" for query, choices, gold in questions[:shots]
        )

    def __call__(self, model: LoadedModel) -> TaskResult:
        pairs = [_spaced(self.opening + query, choice) for query, choices, _ in self.questions for choice in choices]
        scores = iter(loglikelihoods(model, pairs))
        examples: list[dict[str, Any]] = []
        for row, (_, choices, gold) in enumerate(self.questions, self.shots + 1):
            sums, is_greedy = zip(*islice(scores, len(choices)), strict=True)
            picks = np.argmax(sums), np.argmax(np.divide(sums, [len(choice.lstrip(" ")) or 1 for choice in choices]))
            acc, acc_norm = (bool(pick == gold) if len(choices) > 1 else is_greedy[0] for pick in picks)
            examples.append({"row": row, "gold": gold, "loglikelihoods": sums, "acc": acc, "acc_norm": acc_norm})
        measures: dict[str, Measure | float] = {"acc": Measure.of([example["acc"] for example in examples])}
        if len(pairs) > len(examples):
            measures["acc_norm"] = Measure.of([example["acc_norm"] for example in examples])
        else:
            loglikelihood = Measure.of([example["loglikelihoods"][0] for example in examples])
            measures |= {"loglikelihood": loglikelihood, "perplexity": perplexity(-loglikelihood.mean)}
        return TaskResult(measures, examples, f"raw text, {self.shots} shots")
