"""When answers are labels: how each class fares, and which are taken for which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from qlora_kit.console import printable, table

LONGEST_LABEL = 60  # characters
CLASSES_SHOWN, CONFUSIONS_SHOWN = 10, 5


def are_labels(references: Sequence[str]) -> bool:
    """Short, and each there twice on average."""
    distinct = set(references)
    return 2 * len(distinct) <= len(references) and all(len(r) <= LONGEST_LABEL and "\n" not in r for r in distinct)


@dataclass
class Classes:
    figures: dict[str, dict[str, float]]  # for each class that the references have
    confusions: list[tuple[str, str, int]]  # reference, answer and count; the commonest first

    @staticmethod
    def of(answers: Sequence[str], references: Sequence[str]) -> "Classes":
        pairs, given, figures = Counter(zip(references, answers, strict=True)), Counter(answers), {}
        for label, count in sorted(Counter(references).items()):
            right = pairs.pop((label, label), 0)
            precision, f1 = right / max(1, given[label]), 2 * right / (count + given[label])
            figures[label] = {"n": count, "precision": precision, "recall": right / count, "f1": f1}
        return Classes(figures, [(*pair, count) for pair, count in pairs.most_common()])

    @property
    def macro_f1(self) -> float:
        return fmean(figures["f1"] for figures in self.figures.values())

    def __str__(self) -> str:
        weakest = sorted(self.figures.items(), key=lambda item: item[1]["f1"])[:CLASSES_SHOWN]
        rows = [["class" if len(weakest) == len(self.figures) else "weakest classes", "n", "precision", "recall"]]
        rows += [[label, f"{f['n']}", f"{f['precision']:.2f}", f"{f['recall']:.2f}"] for label, f in weakest]
        lines = [f"{count} x {wanted!r} answered as {got!r:.60}" for wanted, got, count in self.confusions]
        return printable("\n".join([table(rows), *lines[:CONFUSIONS_SHOWN]]))
