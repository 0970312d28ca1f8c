"""The user's own measure: a Python function of an answer and its reference."""

import inspect
import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qlora_kit.errors import UserError
from qlora_kit.evaluation.measures.texts import Scores
from qlora_kit.evaluation.questions import Question


class OwnMeasure:
    def __init__(self, function: str | Callable[..., Any]):
        """The function itself, or FILE.py:FUNCTION."""
        self.function = _load(function) if isinstance(function, str) else function
        self.name = getattr(self.function, "__name__", "score").strip("<>")
        self.takes_row = "row" in inspect.signature(self.function).parameters

    def __call__(self, answer: str, reference: str, question: Question) -> Scores:
        where = f"{question.file}, row {question.number}: the measure {self.name}"
        try:
            result = self.function(answer, reference, **{"row": question.row} if self.takes_row else {})
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"{where} raised {type(error).__name__} on the answer {answer!r:.200}: {error}") from error
        scores = result if isinstance(result, Mapping) else {self.name: result}
        if not scores or not all(hasattr(value, "__float__") and math.isfinite(value) for value in scores.values()):
            raise UserError(f"{where} must return a finite number, true or false, or a dict of those; got {result!r}.")
        return {str(name): float(value) for name, value in scores.items()}


def _load(named: str) -> Callable[..., Any]:
    path, _, name = named.rpartition(":")
    try:
        function = runpy.run_path(str(Path(path).expanduser())).get(name)
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"Can't load the measure {named}. {type(error).__name__}: {error}") from error
    if not callable(function):
        raise UserError(f"{path} has no function '{name}'.")
    return function
