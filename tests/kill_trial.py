"""Kill a run with SIGKILL again and again, and compare its adapter with an uninterrupted run's.

python tests/kill_trial.py [KILLS]
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import qlora_kit
from qlora_kit.atomic import PARTIAL

import tiny

STEPS_PER_EPOCH = 6


def processes():
    """They start from a server that has done the slow imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qlora_kit.training.trainer", "qlora_kit.evaluation.evaluator", "tiny"])
    return context


def start(config, *overrides):
    process = processes().Process(target=qlora_kit.train, args=(config, *overrides))
    process.start()
    return process


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.0002)


def steps_logged(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def trial(folder, kills, seed=0):
    """Returns how many of the kills fell in the middle of a save."""
    rng, run = random.Random(seed), folder / "killed"
    config = {
        "model": tiny.make_model(folder / "model"),
        "lora": {"r": 64, "dropout": 0.1},
        "data": {"train": tiny.write_jsonl(folder / "data.jsonl", tiny.pairs(4 * STEPS_PER_EPOCH + 2)), "eval": 0.1},
        "train": {"batch_size": 4, "epochs": 2 * kills + 4, "learning_rate": 2e-3, "save_every": 2, "samples": 0},
    }

    def is_saving():
        return any((run / "checkpoints").glob(f"{PARTIAL}*-step-*"))

    during_a_save = 0
    for kill in range(kills):
        process, step = start(config, f"output_dir={run}"), steps_logged(run) + rng.randint(2, 5)
        wait_for(process, lambda step=step: steps_logged(run) >= step)
        wait_for(process, is_saving) if kill % 2 else time.sleep(rng.uniform(0, 0.03))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_save += is_saving()
    assert steps_logged(run) > STEPS_PER_EPOCH
    for name in ("killed", "whole"):
        start(config, f"output_dir={folder / name}").join()
    for name in ("adapter/adapter_model.safetensors", "metrics.jsonl"):
        killed, whole = ((folder / which / name).read_bytes() for which in ("killed", "whole"))
        if name == "metrics.jsonl":
            killed, whole = (
                [line.partition(b'"elapsed"')[0] for line in text.splitlines()] for text in (killed, whole)
            )
        assert killed == whole, f"{name} differs"
    assert not list(run.rglob(f"{PARTIAL}*"))
    return during_a_save


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Bit-identical after {count} kills, {trial(Path(scratch), count)} of them in the middle of a save.")
