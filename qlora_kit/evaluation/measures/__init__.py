"""How a written answer is judged, and which measure fits a file's references."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qlora_kit.errors import UserError
from qlora_kit.evaluation.measures import calls, labels, texts
from qlora_kit.evaluation.measures.own import OwnMeasure
from qlora_kit.evaluation.questions import Question

Metric = str | Callable[..., Any] | None  # as the user names it
MOST = 0.9  # of the references, that a measure must fit. The others are matched exactly.


@dataclass
class Judge:
    name: str
    description: str
    questions: list[Question]  # those that it judges
    score: Callable[[str, str, Question], texts.Scores]  # of an answer and its reference, both without reasoning
    has_classes: bool = False


def judge_for(questions: Sequence[Question], metric: Metric) -> Judge:
    last = [question for question in questions if question.is_last]
    references = [texts.without_reasoning(question.reference) for question in last]
    are_labels, has_calls = labels.are_labels(references), any(question.calls for question in questions)
    fits = {
        "tool": has_calls,
        "json": _are_most(references, lambda text: texts.parsed_json(text) is not None),
        "number": not are_labels and _are_most(references, texts.is_numeric),
        "exact": True,
    }
    name = metric or next(name for name in fits if fits[name])
    if name == "exact":
        description = "exact match" + " of labels" * are_labels
        return Judge("exact", description, last, lambda got, wanted, _: texts.exact(got, wanted), are_labels)
    if name == "json" and fits["json"]:
        return Judge("json", "their JSON", last, lambda got, wanted, _: texts.as_json(got, wanted))
    if name == "number" and _are_most(references, lambda text: texts.final_number(text) is not None):
        return Judge("number", "their final number", last, lambda got, wanted, _: texts.by_number(got, wanted))
    if name == "tool" and has_calls:
        return _of_calls(questions)
    if name in fits:
        lacking = {"json": "are not JSON objects or lists", "number": "have no number", "tool": "have no tool calls"}
        raise UserError(f"{last[0].file}: the metric is {name}, but its answers {lacking[str(name)]}.")
    own = OwnMeasure(name)
    own(references[0], references[0], last[0])  # so that a mistake in it shows before the model has run
    return Judge(own.name, f"the function {own.name}", last, own)


def _are_most(references: list[str], fits: Callable[[str], bool]) -> bool:
    return sum(map(fits, references)) >= MOST * len(references)


def _of_calls(questions: Sequence[Question]) -> Judge:
    description = "their tool calls, at every turn that makes or could make one"
    if unread := sum(
        not calls.notation_of(texts.without_reasoning(q.reference), q.calls) for q in questions if q.calls
    ):
        description += f" ({unread:,} in a notation that is not known must match as text)"
    judged = [question for question in questions if question.calls or question.may_call]
    return Judge("tool", description, judged, lambda got, wanted, question: calls.by_calls(got, wanted, question.calls))
