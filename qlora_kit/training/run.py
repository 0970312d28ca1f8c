"""What `train` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qlora_kit.console import counted, printable
from qlora_kit.evaluation.results import Evaluation


@dataclass
class Run:
    """Wherever a model is asked for, it stands for its folder."""

    path: Path
    samples: list[tuple[str, str, str]] = field(default_factory=list)  # prompts, and the answers of base and tuned
    evaluation: Evaluation | None = None  # of the config's tasks

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_bytes().splitlines()]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        blocks = []
        for sample in self.samples:
            prompt, base, tuned = (printable(text).strip().replace("\n", " ⏎ ") for text in sample)
            blocks.append(f"prompt: {prompt}\nbase:   {base}\ntuned:  {tuned}")
        if self.evaluation:
            blocks.append(str(self.evaluation))
        last = self.metrics[-1]
        figures = counted(last["step"], "step")
        for key, name in (("loss", "loss"), ("eval_loss", "validation loss")):
            figures += "" if last.get(key) is None else f", {name} {last[key]:.4f}"
        blocks.append(
            f"{figures}. The adapter is in {self.path / 'adapter'}. Next:\n"
            f"  qlora-kit chat {self.path}\n"
            f"  qlora-kit eval {self.path} --tasks YOUR_TEST_FILE\n"
            f"  qlora-kit export {self.path} exports/{self.path.resolve().name}"
        )
        return "\n\n".join(blocks)
