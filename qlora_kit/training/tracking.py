"""Where each step's figures go: metrics.jsonl, the terminal, loss.png and W&B."""

import json
import math
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from qlora_kit import atomic
from qlora_kit.backend import Backend
from qlora_kit.config import Config
from qlora_kit.console import say, size
from qlora_kit.runs import metrics

LINE_EVERY = 10  # seconds, without a terminal
WIDE_RANGE = 20  # of the largest loss to the smallest, past which a linear scale would flatten the end of the curve


def validation_line(figures: dict[str, Any]) -> str:
    """Empty if the step had no validation."""
    parts = []
    if figures.get("eval_loss") is not None:
        parts.append(f"validation loss {figures['eval_loss']:.4f}")
        if "eval_accuracy" in figures:
            parts.append(f"margin {figures['eval_margin']:.3f}, accuracy {figures['eval_accuracy']:.1%}")
    for name, value in figures.items():
        if name.startswith("eval/") and not name.endswith(("_stderr", "/perplexity")) and value is not None:
            parts.append(f"{name.removeprefix('eval/')} {value:.4f}")
    return ", ".join(parts)


class Tracker:
    def __init__(self, folder: Path, config: Config, run_id: str, step: int, steps: int, backend: Backend):
        self.path, self.steps, self.backend = folder / metrics.FILE, steps, backend
        metrics.repair_metrics(folder, step)
        self.wandb = Wandb(folder, config, run_id)
        is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        layout = "{percentage:3.0f}% {bar} {n_fmt}/{total_fmt}{postfix}"
        self.bar = tqdm(total=steps, initial=step, bar_format=layout, disable=not is_watched)
        self.recent: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], maxlen=21)
        self.printed = -math.inf

    def log(self, figures: dict[str, Any]) -> None:
        figures = {key: value if math.isfinite(value) else None for key, value in figures.items()}
        with atomic.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(figures) + "\n")
        if before := [name for name in figures if name.endswith("_before")]:
            self.wandb.log({"step": 0} | {name.removesuffix("_before"): figures.pop(name) for name in before})
        self.wandb.log(figures)

        now, step = time.monotonic(), figures["step"]
        self.recent.append((now, figures["tokens"]))
        seconds, tokens = now - self.recent[0][0], sum(tokens for _, tokens in list(self.recent)[1:])
        left = tqdm.format_interval(seconds / (len(self.recent) - 1) * (self.steps - step))
        loss = "not finite" if figures["loss"] is None else f"{figures['loss']:.4f}"
        status = f"loss {loss}, {tokens / seconds:,.0f} tokens/s, {size(self.backend.peak_memory())}, {left} left"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if self.bar.disable and (now - self.printed > LINE_EVERY or step == self.steps):
            self.printed = now
            say(f"step {step}/{self.steps}: {status}")
        if line := validation_line(figures):
            say(f"step {step}/{self.steps}: {line}")

    def flush(self) -> None:
        """Before a checkpoint, which must never be ahead of the metrics."""
        with atomic.writing(self.path), self.path.open("a") as file:
            os.fsync(file.fileno())

    def plot(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        rows = metrics.read_metrics(self.path.parent)
        rows = [{"step": 0, "eval_loss": row.get("eval_loss_before")} for row in rows[:1]] + rows
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for key, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o-")):
            if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label, linewidth=1.2)
                axes.legend(frameon=False)
        losses = [loss for line in axes.lines for loss in line.get_ydata() if loss > 0]
        if losses and max(losses) > WIDE_RANGE * min(losses):
            axes.set(xlabel="step", ylabel="loss, on a log scale", yscale="log")
        else:
            axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        with atomic.staged(self.path.with_name("loss.png")) as stage:
            figure.savefig(stage, dpi=120)


class Wandb:
    """It never asks a question, and nothing that goes wrong with it stops the training."""

    def __init__(self, folder: Path, config: Config, run_id: str):
        self.run = None
        if not config.wandb.project:
            return
        with self._guarded():
            import wandb

            mode = wandb.setup().settings.mode
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                mode = "offline"
                say(f"W&B has no login, so it logs offline. Upload later with: wandb sync {folder}/wandb/offline-*")
            self.run = wandb.init(
                **config.wandb.model_dump(),
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=folder,
                config=config.model_dump(mode="json"),
                settings=wandb.Settings(init_timeout=30, console="off", silent=mode != "online"),
            )
            self.run.define_metric("*", step_metric="step")

    def log(self, figures: dict[str, Any]) -> None:
        if self.run:
            with self._guarded():
                self.run.log(figures)

    def finish(self) -> None:
        if self.run:
            with self._guarded():
                self.run.finish()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            key = os.environ.get("WANDB_API_KEY")
            reason = str(error).replace(key, "<key>") if key else str(error)
            say(f"W&B failed, and is off for the rest of this run; metrics.jsonl has every step. {reason}")
