"""Tasks that are the user's own files. The columns say which kind."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from qlora_kit.data.corpus import Corpus
from qlora_kit.data.reading.sources import Part, open_source
from qlora_kit.data.rows.values import as_text, column_name, structured
from qlora_kit.errors import UserError
from qlora_kit.evaluation.preferences import Preferences
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.evaluation.results import Measure, TaskResult, perplexity
from qlora_kit.evaluation.scoring import answers, loglikelihoods
from qlora_kit.models import LoadedModel, ModelSource
from qlora_kit.packing import Example

Task = Callable[[LoadedModel], TaskResult]
Question = tuple[str, list[str], int]  # query, choices, and the index of the right one


def file_task(path: str, model: ModelSource, shots: int, how: HowToRead) -> Task:
    """All of the file is checked here, before any weights load."""
    if not how.columns and _are_of_questions(how.headers(path, _question_columns)):
        parts = open_source(how.source(path), _question_columns, is_training=False)
        return Choices([question for part in parts for question in _questions(part)], shots, how.limit)
    if shots:
        raise UserError(f"{path}: --shots is for multiple-choice files and harness tasks.")
    corpus = how.corpus(path, model, objective="auto")
    return Answers(corpus) if corpus.objective == "sft" else Preferences(corpus)


def _are_of_questions(headers: list[str]) -> bool:
    names = set(map(column_name, headers))
    return {"query", "choices"} <= names or {"context", "continuation"} <= names


def _question_columns(headers: list[str]) -> int:
    if not _are_of_questions(headers):
        raise UserError("they are not the columns of questions.")
    return 2


def _questions(part: Part) -> list[Question]:
    questions = []
    for number, (_, row) in enumerate(part.rows(), 1):
        try:
            questions.append(_question({column_name(key): row[key] for key in row} if isinstance(row, dict) else {}))
        except UserError as error:
            raise UserError(f"{part.name}, row {number}: {error}") from None
    return questions


def _question(row: dict[str, Any]) -> Question:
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

    def __init__(self, questions: list[Question], shots: int, limit: int | None):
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
        measures: dict[str, Measure | float] = {"loss": loss, "perplexity": perplexity(loss.mean)}
        if all(item[0].targets[0] == 1 for item in items):
            return TaskResult(
                measures, examples, f"raw text, in windows of up to {self.corpus.items['longest'].max():,} tokens"
            )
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
