"""The training loop."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from qlora_kit.console import say
from qlora_kit.engine.engine import Engine
from qlora_kit.engine.objective import Objective
from qlora_kit.errors import UserError
from qlora_kit.packing import Group, examples_in
from qlora_kit.runs.checkpoints import Checkpoint, Progress
from qlora_kit.training.objectives import WITH_REFERENCE, Dpo, Kto, Orpo, Supervised, groups_for
from qlora_kit.training.optimizer import BLOCK, Optimizer, learning_rate
from qlora_kit.training.reference import Reference
from qlora_kit.training.setup import TrainingSetup
from qlora_kit.training.tracking import validation_line

SAVE_SECONDS = 600
VALIDATED_TOGETHER = 512  # items
MAX_BAD_STEPS = 5  # in a row
LOWER_IS_BETTER = "loss|perplexity|bits_per_byte|error|distance"
FLOAT16_SCALE, GROW_SCALE_AFTER = 2.0**16, 1000

Figures = dict[str, float]
Ending = Literal["done", "early", "interrupted"]


class Loop:
    def __init__(self, setup: TrainingSetup, engine: Engine, optimizer: Optimizer):
        self.setup, self.settings, self.engine, self.optimizer = setup, setup.config.train, engine, optimizer
        self.reference = Reference(engine, optimizer) if self.settings.objective in WITH_REFERENCE else None
        self.objective = self._objective()
        self.scales_loss = setup.base.dtype == torch.float16
        self.progress = Progress(loss_scale=FLOAT16_SCALE if self.scales_loss else 1)
        self.best: Tensor | None = None  # the weights at the best validation, if stopping early
        self.score_tasks: Callable[[], Figures] | None = None  # if they are part of a validation
        metric = (self.settings.best_by or "loss").rpartition("/")[2]
        self.sign = 1 if re.search(LOWER_IS_BETTER, metric) else -1  # that makes the watched figure a loss

    def _objective(self) -> Objective:
        name, beta = self.settings.objective, self.settings.beta
        if not self.reference:
            return Orpo(beta) if name == "orpo" else Supervised()
        return Dpo(beta, self.reference) if name == "dpo" else Kto(beta, self.reference, self.setup.train.max_length)

    def run(self, log: Callable[[Figures], None], save: Callable[[], None]) -> Ending:
        """Train until there is a reason to stop. It is saved by then."""
        progress, settings, steps = self.progress, self.settings, self.setup.steps
        started, saved, bad_steps = time.monotonic() - progress.elapsed, time.monotonic(), 0
        before = self._validate_start()
        with _deferred_signals() as signals:
            while progress.step < steps and not self._has_stalled():
                step = progress.step + 1
                groups, rate = self.setup.groups(step), learning_rate(settings, step, steps)
                measured, norm = self._take_step(groups, rate)
                if math.isfinite(measured["loss"] + norm):
                    bad_steps = 0
                else:
                    bad_steps += 1
                    say(f"step {step}: the loss or its gradient is not finite, so the update is left out.")
                    if bad_steps == min(MAX_BAD_STEPS, steps):
                        raise UserError(
                            f"Stopped after {bad_steps} such steps in a row; the last good checkpoint is kept. "
                            "Try a lower train.learning_rate, or a wider quantization.compute_dtype."
                        )
                tokens = sum(len(example.ids) for example in examples_in(groups))
                figures = {"step": step, **measured, "learning_rate": rate, "grad_norm": norm, "tokens": tokens}
                is_last_of_period = step % (settings.eval_every or self.setup.batches.per_epoch) == 0
                if self._validates and (is_last_of_period or step == steps):
                    figures |= self._validate(step)
                progress.step, progress.elapsed = step, time.monotonic() - started
                log(figures | (before if step == 1 else {}) | {"elapsed": progress.elapsed})

                if settings.save_every:
                    is_due = step % settings.save_every == 0
                else:
                    is_due = time.monotonic() - saved > SAVE_SECONDS
                is_due, is_interrupted = self._in_any_process(is_due, bool(signals))
                if is_interrupted and step < steps:
                    save()
                    return "interrupted"
                if is_due and not bad_steps:
                    save()
                    saved = time.monotonic()
            save()
        return "early" if self._has_stalled() else "done"

    def _take_step(self, groups: list[Group], rate: float) -> tuple[Figures, float]:
        """With the gradient's norm before clipping. Unless that and the loss are finite, nothing has changed."""
        progress, gradient, scale = self.progress, self.optimizer.gradient, self.progress.loss_scale
        while True:
            figures = self.engine.backward(groups, self.objective, gradient, scale)
            *values, norm = torch.cat([figures, _norm(gradient)[None] / scale]).tolist()  # this waits for the device
            measured, loss = dict(zip(self.objective.figures, values, strict=True)), values[0]
            if math.isfinite(loss + norm):
                break
            if scale <= 1 or not math.isfinite(loss):
                return measured, norm  # the scale was not the cause, so it stays as it was
            scale /= 2  # float16 may have overflowed
        if scale < progress.loss_scale:
            progress.loss_scale, progress.steps_at_scale = scale, 0
        factor = min(1, (self.settings.max_grad_norm or math.inf) / (norm + 1e-6)) / scale
        if factor != 1:
            gradient.mul_(factor)
        self.optimizer.step(rate)
        progress.steps_at_scale += 1
        if self.scales_loss and progress.steps_at_scale == GROW_SCALE_AFTER:
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale * 2, 0
        return measured, norm

    @property
    def _validates(self) -> bool:
        return bool(self.setup.validation or self.score_tasks)

    def _validate_start(self) -> Figures:
        """An adapter that training starts from may stay the best. A new one has learned nothing, so it can't."""
        if self.progress.step or not self._validates:
            return {}
        figures = self._validate(0, may_be_best=bool(self.setup.start))
        say(f"step 0/{self.setup.steps}: {validation_line(figures)}")
        return {f"{name}_before": value for name, value in figures.items()}

    def _on_validation_data(self) -> Figures:
        if not self.setup.validation:
            return {}
        totals, count = torch.zeros(len(self.objective.figures), dtype=torch.float64), 0.0
        for items in self.setup.validation.chunks(VALIDATED_TOGETHER):
            groups = groups_for(self.settings.objective, items)
            totals += self.engine.add_up(groups, self.objective)
            count += self.objective.count(groups)
        return {
            f"eval_{name}": mean for name, mean in zip(self.objective.figures, (totals / count).tolist(), strict=True)
        }

    def _validate(self, step: int, may_be_best: bool = True) -> Figures:
        figures, progress = self._on_validation_data(), self.progress
        figures |= self.score_tasks() if self.score_tasks else {}
        watched = f"eval/{self.settings.best_by}" if self.settings.best_by else "eval_loss"
        if watched not in figures and self.settings.best_by and not step:
            names = [name.removeprefix("eval/") for name in figures if "/" in name and not name.endswith("_stderr")]
            raise UserError(f"train.best_by is '{self.settings.best_by}', and the tasks give: {', '.join(names)}.")
        if may_be_best:
            progress.validations_since_best += 1
            loss = self.sign * figures.get(watched, math.nan)
            if loss < (math.inf if progress.best_loss is None else progress.best_loss):
                progress.best_loss, progress.best_step, progress.validations_since_best = loss, step, 0
                self.best = self.optimizer.weights.detach().to("cpu", copy=True) if self.settings.patience else None
        return figures

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs, besides the progress."""
        best = {} if self.best is None else {"best": self.best}
        return self.optimizer.state() | best | (self.reference.state() if self.reference else {})

    def restore(self, saved: Checkpoint) -> None:
        self.progress, self.best = saved.progress, saved.tensors.get("best")
        self.optimizer.restore(saved.tensors)
        if self.reference:
            self.reference.restore(saved.tensors)

    def _has_stalled(self) -> bool:
        return self.progress.validations_since_best >= (self.settings.patience or math.inf)

    def _in_any_process(self, *flags: bool) -> list[bool]:
        if self.engine.ranks.count == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.float32, device=self.optimizer.gradient.device)
        return self.engine.ranks.add_up(votes).bool().tolist()


def _norm(gradient: Tensor) -> Tensor:
    """In two stages: one float32 sum over millions of squares loses digits on CPU."""
    return gradient.view(-1, BLOCK).norm(dim=1).norm()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step to end. A second Ctrl-C doesn't."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and received and "RANK" not in os.environ:  # a launcher repeats the first
            raise KeyboardInterrupt
        received.append(number)
        os.write(2, b"\nStopping after this step.\n")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
