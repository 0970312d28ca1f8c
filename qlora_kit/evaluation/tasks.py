"""Tasks that are the user's own files. The columns say which kind."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from qlora_kit.config import Data, Source
from qlora_kit.console import say
from qlora_kit.data.corpus import Corpus, read_sources
from qlora_kit.data.shapes import column_name, find_shape
from qlora_kit.data.sources import Part, open_source
from qlora_kit.errors import UserError
from qlora_kit.evaluation.results import Measure, TaskResult
from qlora_kit.evaluation.scoring import answers, loglikelihoods
from qlora_kit.models import LoadedModel, ModelSource
from qlora_kit.packing import Example

Task = Callable[[LoadedModel], TaskResult]
TEXT_WINDOW = 2048


def file_task(
    path: str, model: ModelSource, shots: int, limit: int | None, columns: Mapping[Any, str], system: str | None
) -> Task:
    """All of the file is checked here, before any weights load."""
    headers = set(map(column_name, _headers(path, columns)))
    if not columns and ({"query", "choices"} <= headers or {"context", "continuation"} <= headers):
        parts = open_source(Source(path=path), {})
        return Choices([question for part in parts for question in _questions(part)], shots, limit)
    if shots:
        raise UserError(f"{path}: --shots is for multiple-choice files and harness tasks.")
    return Answers(read_corpus(path, model, limit, columns, system))


def read_corpus(
    path: str, model: ModelSource, limit: int | None, columns: Mapping[Any, str], system: str | None
) -> Corpus:
    """The file as training would read it, with the run's own column names and system prompt unless others are given."""
    own = model.provenance.columns if model.provenance else {}
    columns = columns or (own if _shape(path, own) else {})
    data = Data(train=[Source(path=path)], columns=dict(columns), system=model.system if system is None else system)
    window = min(model.base.context, TEXT_WINDOW) if "text" in _shape(path, columns) else model.base.context
    corpus = read_sources(data.train, data, model.chat, window)
    if corpus.left_out:
        example = "{file}, row {row}: {reason}".format(**corpus.left_out[0])
        say(f"{len(corpus.left_out):,} rows are left out, such as {example}.")
    corpus.items = corpus.items[:limit]
    return corpus


def _headers(path: str, columns: Mapping[Any, str]) -> list[str]:
    """None if the first row can't be read. Reading the whole file then gives the reason."""
    with suppress(UserError):
        _, row = next(open_source(Source(path=path), columns)[0].rows(), (None, None))
        return list(row) if isinstance(row, dict) else []
    return []


def _shape(path: str, columns: Mapping[Any, str]) -> dict[str, str]:
    with suppress(UserError):
        return find_shape(_headers(path, columns), columns)
    return {}


Question = tuple[str, list[str], int]  # query, choices, and the index of the right one


def _questions(part: Part) -> list[Question]:
    questions = []
    for number, (_, row) in enumerate(part.rows(), 1):
        row = {column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
        if "continuation" in row:
            row = {"query": row.get("context"), "choices": [row["continuation"]], "gold": 0}
        query, choices, gold = row.get("query"), row.get("choices"), row.get("gold")
        if not (
            isinstance(query, str) and isinstance(choices, list) and all(isinstance(c, str) and c for c in choices)
        ):
            raise UserError(f"{part.name}, row {number}: it needs a text `query` and a list of texts as `choices`.")
        if type(gold) is not int or not 0 <= gold < len(choices):
            raise UserError(f"{part.name}, row {number}: `gold` must index the choices from 0; got {gold!r}.")
        questions.append((query, choices, gold))
    return questions


class Choices:
    """Which choice is likeliest after its query. With one choice, whether greedy decoding would write it."""

    def __init__(self, questions: list[Question], shots: int, limit: int | None):
        if shots >= len(questions):
            raise UserError(f"{shots} shots leave none of the {len(questions)} questions to score.")
        self.shots, self.questions = shots, questions[shots:][:limit]
        self.opening = "".join(f"{query} {choices[gold]}\n\n" for query, choices, gold in questions[:shots])

    def __call__(self, model: LoadedModel) -> TaskResult:
        pairs = [(self.opening + query, f" {choice}") for query, choices, _ in self.questions for choice in choices]
        scores = iter(loglikelihoods(model, pairs))
        examples: list[dict[str, Any]] = []
        for row, (_, choices, gold) in enumerate(self.questions, self.shots + 1):
            sums, is_greedy = zip(*islice(scores, len(choices)), strict=True)
            picks = np.argmax(sums), np.argmax(np.divide(sums, [len(choice) for choice in choices]))
            acc, acc_norm = (bool(pick == gold) if len(choices) > 1 else is_greedy[0] for pick in picks)
            examples.append({"row": row, "gold": gold, "loglikelihoods": sums, "acc": acc, "acc_norm": acc_norm})
        measures: dict[str, Measure | float] = {"acc": Measure.of([example["acc"] for example in examples])}
        if len(pairs) > len(examples):
            measures["acc_norm"] = Measure.of([example["acc_norm"] for example in examples])
        else:
            measures["perplexity"] = math.exp(-np.mean([example["loglikelihoods"][0] for example in examples]))
        return TaskResult(measures, examples, f"raw text, {self.shots} shots")


class Answers:
    """The loss on what training would learn; and for conversations, whether the last answer is generated exactly."""

    def __init__(self, corpus: Corpus):
        self.corpus = corpus

    def __call__(self, model: LoadedModel) -> TaskResult:
        items = [self.corpus.examples([index]) for index in range(len(self.corpus))]
        scores = iter(model.engine.score([example for item in items for example in item]))
        examples, endings = [], []
        for index, item in enumerate(items):
            logprobs, is_top = (np.concatenate(parts) for parts in zip(*islice(scores, len(item)), strict=True))
            examples.append(
                {"row": self.corpus.where(index)[1], "tokens": len(logprobs), "loss": -float(logprobs.mean())}
            )
            endings.append((item[-1], is_top))
        tokens = np.array([example["tokens"] for example in examples])
        loss = Measure.of([example["loss"] for example in examples] * tokens, tokens)
        measures: dict[str, Measure | float] = {"loss": loss, "perplexity": math.exp(loss.mean)}
        if all(item[0].targets[0] == 1 for item in items):
            return TaskResult(measures, examples, f"raw text, in windows of {self.corpus.max_length} tokens")
        for example, outcome in zip(examples, _exact_matches(model, endings), strict=True):
            example |= outcome
        return TaskResult({"acc": Measure.of([e["acc"] for e in examples]), **measures}, examples, "the chat template")


def _exact_matches(model: LoadedModel, endings: list[tuple[Example, np.ndarray]]) -> list[dict[str, Any]]:
    """If each token of an answer is the likeliest, greedy decoding is known to write it, and need not run."""
    decode, outcomes, prompts, lengths, pending = model.chat.tokenizer.decode, [], [], [], []
    for example, is_top in endings:
        end = example.targets[-1]
        start = np.flatnonzero(~example.learned[:end])[-1] + 1
        outcomes.append({"expected": decode(example.ids[start:end]), "answer": decode(example.ids[start:end])})
        if not is_top[start - end - 1 :].all():
            pending.append(outcomes[-1])
            prompts.append(example.ids[:start].tolist())
            lengths.append(int(end - start) + 8)  # a longer answer can't match
    for outcome, answer in zip(pending, answers(model, prompts, lengths), strict=True):
        outcome["answer"] = answer
    return [outcome | {"acc": outcome["answer"].strip() == outcome["expected"].strip()} for outcome in outcomes]
