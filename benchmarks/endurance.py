"""The cost of a checkpoint, and memory over a long run: `python benchmarks/endurance.py`."""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import qlora_kit
from qlora_kit.training import trainer
from qlora_kit.training.loop import SAVE_SECONDS
from qlora_kit.training.tracking import Tracker

import shapes
from gpu import write_data


def saving(folder: Path) -> None:
    save = trainer.save_checkpoint

    def timed(*arguments: Any) -> None:
        start = time.monotonic()
        save(*arguments)
        seconds = time.monotonic() - start
        print(f"A checkpoint took {seconds:.2f} s: {seconds / SAVE_SECONDS:.2%} of the default interval.")

    with mock.patch.object(trainer, "save_checkpoint", timed):
        overrides = f"output_dir={folder}/run", f"data.train={folder}/orders.jsonl", "data.eval=null"
        qlora_kit.train(qlora_kit.init(folder), *overrides, "train.max_steps=1", "train.samples=0")


def long_run(folder: Path) -> None:
    log = Tracker.log

    def watched(self: Tracker, figures: dict[str, Any]) -> None:
        log(self, figures)
        if figures["step"] % 400 == 0:
            print(f"step {figures['step']}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB resident")

    shapes.write("tiny", folder / "model")
    config = {"model": folder / "model", "data": write_data(folder / "rows.jsonl", "chat", 500, 0.05)}
    with mock.patch.object(Tracker, "log", watched):
        qlora_kit.train(config, f"output_dir={folder}/run", "train.max_steps=2000", "train.batch_size=4")


if __name__ == "__main__":
    for trial in (long_run, saving):
        with tempfile.TemporaryDirectory() as scratch:
            trial(Path(scratch))
