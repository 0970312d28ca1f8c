"""What `train` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_kit.console import counted, printable
from qlora_kit.runs.checkpoints import checkpoints
from qlora_kit.runs.identity import read_info
from qlora_kit.runs.metrics import read_metrics

if TYPE_CHECKING:  # a finished run is shown without PyTorch
    from qlora_kit.evaluation.results import Evaluation


def last_step(folder: Path) -> int:
    """Of a finished run. One that stopped early has it only in its checkpoints and its metrics."""
    if (info := read_info(folder)).finished == "done":
        return info.steps
    saved = [int(path.name.removeprefix("step-")) for path in checkpoints(folder / "checkpoints")]
    return max([0, *saved, *(line["step"] for line in read_metrics(folder))])


@dataclass
class Run:
    """Wherever a model is asked for, it stands for its folder."""

    path: Path
    samples: list[tuple[str, str, str]] = field(default_factory=list)  # prompts, and the answers of base and tuned
    compared_with: str = "base"  # or "before", if the samples' first answers are those of a reference with an adapter
    evaluation: Evaluation | None = None  # of the config's tasks

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        blocks = []
        for sample in self.samples:
            prompt, base, tuned = (printable(text).strip().replace("\n", " ⏎ ") for text in sample)
            blocks.append(f"prompt: {prompt}\n{self.compared_with + ':':8}{base}\ntuned:  {tuned}")
        if self.evaluation:
            blocks.append(str(self.evaluation))
        step = last_step(self.path)
        last = next((line for line in self.metrics if line["step"] == step), {})
        figures = counted(step, "step")
        for key, name in (("loss", "loss"), ("eval_loss", "validation loss")):
            figures += "" if last.get(key) is None else f", {name} {last[key]:.4f}"
        if last.get("eval_accuracy") is not None:
            figures += f", preference accuracy {last['eval_accuracy']:.1%}"
        blocks.append(
            f"{figures}. The adapter is in {self.path / 'adapter'}. Next:\n"
            f"  qlora-kit chat {self.path}\n"
            f"  qlora-kit eval {self.path} --tasks YOUR_TEST_FILE\n"
            f"  qlora-kit export {self.path} exports/{self.path.resolve().name}"
        )
        return "\n\n".join(blocks)
