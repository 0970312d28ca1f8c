"""Scores with their standard errors, and base and tuned side by side."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from qlora_kit.console import printable, table
from qlora_kit.evaluation.measures.labels import Classes

FAILURES_SHOWN, CHARACTERS_SHOWN = 3, 200


def perplexity(loss: float) -> float:
    """That of a long continuation can be past any float."""
    return math.exp(loss) if loss < 700 else math.inf


@dataclass
class Measure:
    """sum(values) / sum(weights), with one of each for every example. A loss is weighted by its tokens."""

    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: Any, weights: Any = 1) -> "Measure":
        return cls(*np.broadcast_arrays(np.array(values, float), np.array(weights, float)))

    @property
    def mean(self) -> float:
        return float(self.values.sum() / self.weights.sum())

    @property
    def stderr(self) -> float | None:
        if len(self.values) < 2:
            return None
        residuals = self.values - self.mean * self.weights
        return float(residuals.std(ddof=1) / math.sqrt(len(residuals)) / self.weights.mean())

    def __sub__(self, other: "Measure") -> "Measure":
        """Example by example, so that what makes an example hard for both models cancels."""
        return Measure(self.values - other.values, self.weights)


@dataclass
class TaskResult:
    measures: dict[str, Measure | float]  # a float has no value for each example
    examples: list[dict[str, Any]]
    prompting: str
    metric: str | None = None  # of written answers
    judged_by: str = ""  # the same, in words
    classes: Classes | None = None

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for name, measure in self.measures.items():
            if isinstance(measure, Measure):
                figures |= {name: measure.mean, f"{name}_stderr": measure.stderr}
            else:
                figures[name] = measure if math.isfinite(measure) else None
        return figures

    def count(self, name: str) -> str:
        """Of the examples that a figure is over, for a table."""
        measure = self.measures.get(name)
        return str(len(measure.values if isinstance(measure, Measure) else self.examples) or "")

    def __sub__(self, other: "TaskResult") -> "TaskResult":
        """Paired, where both have values for the same examples."""
        are_same_rows = [e.get("row") for e in self.examples] == [e.get("row") for e in other.examples]
        differences: dict[str, Measure | float] = {}
        for name, mine in self.measures.items():
            theirs = other.measures.get(name, math.nan)
            if isinstance(mine, Measure) and isinstance(theirs, Measure):
                is_paired = are_same_rows and np.array_equal(mine.weights, theirs.weights)
                differences[name] = mine - theirs if is_paired else mine.mean - theirs.mean
            else:
                differences[name] = getattr(mine, "mean", mine) - getattr(theirs, "mean", theirs)  # type: ignore[operator]
        return TaskResult(differences, [], self.prompting)

    def remarks(self, task: str) -> list[str]:
        """On written answers: how they were judged, and a few that failed."""
        if not self.metric:
            return []
        cut = sum(example["is_cut"] for example in self.examples)
        note = f" {cut:,} of {len(self.examples):,} were cut; see --max-new-tokens." if cut else ""
        blocks = [f"{task}: answers are judged by {self.judged_by}.{note}", *[str(self.classes)] * bool(self.classes)]
        main = next(iter(self.measures))
        best = max(1, *(example.get(main, 1) for example in self.examples))
        failures = [example for example in self.examples if example.get(main, best) < best]
        for failure in sorted(failures, key=lambda example: example[main])[:FAILURES_SHOWN]:
            texts = [f"  {key + ':':10}{_shortened(failure[key])}" for key in ("prompt", "expected", "answer")]
            blocks.append("\n".join([f"row {failure['row']}, {main} {float(failure[main]):g}", *texts]))
        return blocks


@dataclass
class Evaluation:
    tuned: dict[str, TaskResult]
    base: dict[str, TaskResult] = field(default_factory=dict)  # the same weights without the adapter
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {name: result.figures() | {"n": len(result.examples)} for name, result in self.tuned.items()}

    def to_json(self) -> dict[str, Any]:
        prompting = {name: result.prompting for name, result in self.tuned.items()}
        metrics = {name: result.metric for name, result in self.tuned.items() if result.metric}
        return {
            "results": self.results,
            "base": {name: result.figures() for name, result in self.base.items()},
            "difference": {name: (self.tuned[name] - result).figures() for name, result in self.base.items()},
            "classes": {name: asdict(result.classes) for name, result in self.tuned.items() if result.classes},
            "settings": self.settings | {"prompting": prompting, "metric": metrics},
        }

    def figures(self) -> dict[str, float]:
        return {
            f"{section}/{task}/{name}": value
            for section, results in (("eval", self.tuned), ("eval_base", self.base))
            for task, result in results.items()
            for name, value in result.figures().items()
            if value is not None
        }

    def __str__(self) -> str:
        rows = [["task", "n", "metric", *(["base", "tuned", "difference"] if self.base else ["value"])]]
        for task, tuned in self.tuned.items():
            columns = [self.base[task], tuned, tuned - self.base[task]] if self.base else [tuned]
            for name in tuned.measures:
                cells = [
                    _cell(column.measures.get(name, math.nan), sign)
                    for column, sign in zip(columns, ("", "", "+"), strict=False)
                ]
                rows.append([task, tuned.count(name), name, *cells])
        step = self.settings.get("step")
        scores = table(rows) + ("" if step is None else f"\nThe tuned model is that of step {step:,}.")
        return "\n\n".join([scores, *(block for task, result in self.tuned.items() for block in result.remarks(task))])


@dataclass
class Evaluations:
    """Of several models on the same tasks. Differences are from the first."""

    models: dict[str, Evaluation]

    @property
    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        return {name: evaluation.results for name, evaluation in self.models.items()}

    def to_json(self) -> dict[str, Any]:
        (_, first), *others = self.models.items()
        differences = {
            name: {task: (result - first.tuned[task]).figures() for task, result in other.tuned.items()}
            for name, other in others
        }
        return {"models": {name: each.to_json() for name, each in self.models.items()}, "difference": differences}

    def __str__(self) -> str:
        first, rows = next(iter(self.models.values())), [["task", "n", "metric", "model", "value", "from the first"]]
        for task, reference in first.tuned.items():
            for metric in reference.measures:
                for name, evaluation in self.models.items():
                    result = evaluation.tuned[task]
                    value, gain = (r.measures.get(metric, math.nan) for r in (result, result - reference))
                    cells = [_cell(value, ""), "" if evaluation is first else _cell(gain, "+")]
                    rows.append([task, result.count(metric), metric, name, *cells])
        notes = [f"{task}: answers are judged by {r.judged_by}." for task, r in first.tuned.items() if r.metric]
        return "\n".join([table(rows), *notes])


def _shortened(text: str) -> str:
    line, half = printable(text).strip().replace("\n", " ⏎ "), CHARACTERS_SHOWN // 2
    return line if len(line) <= CHARACTERS_SHOWN else f"{line[:half]} ... {line[-half:]}"


def _cell(measure: Measure | float, sign: str) -> str:
    if not isinstance(measure, Measure):
        return f"{measure:{sign}.4f}" if abs(measure) < 1e9 else f"{measure:{sign}.3g}"
    return f"{measure.mean:{sign}.4f}" + ("" if measure.stderr is None else f" ± {measure.stderr:.4f}")
