"""Scores with their standard errors, and base and tuned side by side."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qlora_kit.console import table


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

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for name, measure in self.measures.items():
            if isinstance(measure, Measure):
                figures |= {name: measure.mean, f"{name}_stderr": measure.stderr}
            else:
                figures[name] = measure if math.isfinite(measure) else None
        return figures

    def __sub__(self, other: "TaskResult") -> "TaskResult":
        differences = {name: measure - other.measures[name] for name, measure in self.measures.items()}  # type: ignore[operator]
        return TaskResult(differences, [], self.prompting)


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
        return {
            "results": self.results,
            "base": {name: result.figures() for name, result in self.base.items()},
            "difference": {name: (self.tuned[name] - result).figures() for name, result in self.base.items()},
            "settings": self.settings | {"prompting": prompting},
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
                    _cell(column.measures[name], sign) for column, sign in zip(columns, ("", "", "+"), strict=False)
                ]
                rows.append([task, f"{len(tuned.examples) or ''}", name, *cells])
        step = self.settings.get("step")
        return table(rows) + ("" if step is None else f"\nThe tuned model is that of step {step:,}.")


def _cell(measure: Measure | float, sign: str) -> str:
    if not isinstance(measure, Measure):
        return f"{measure:{sign}.4f}" if abs(measure) < 1e9 else f"{measure:{sign}.3g}"
    return f"{measure.mean:{sign}.4f}" + ("" if measure.stderr is None else f" ± {measure.stderr:.4f}")
