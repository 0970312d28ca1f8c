"""Runs that survive."""

import errno
import gc
import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.training.tracking import Tracker

import kill_trial
import tiny
from driving import adapter_bytes, interrupted, losses, snapshot


def test_sigkill(tmp_path):
    kill_trial.trial(tmp_path, kills=4)


@pytest.mark.parametrize(
    ("number", "setting"),
    [
        (signal.SIGINT, "train.optimizer=adamw"),
        (signal.SIGTERM, "train.optimizer=paged_adamw_8bit"),
        (signal.SIGINT, "quantization.compute_dtype=float16"),
    ],
)
def test_a_signal_saves_and_the_run_resumes_in_a_later_epoch(config, tmp_path, number, setting):
    settings = [setting, "train.epochs=2", "lora.dropout=0.1", "data.eval=0.1", "train.patience=5"]
    whole = qlora_kit.train(config, *settings, f"output_dir={tmp_path}/whole")
    interrupted(config, 7, *settings, number=number)
    assert (tmp_path / "run/checkpoints/step-7").is_dir()
    assert qlora_kit.load(tmp_path / "run").adapted
    run = qlora_kit.train(config, *settings, "train.memory_limit=20GiB", "train.save_every=3")
    assert (losses(run), adapter_bytes(run)) == (losses(whole), adapter_bytes(whole))
    assert {path.suffix for path in (run.path / "checkpoints").glob("*/*")} == {
        ".json",
        ".safetensors",
        ".jinja",
        ".md",
    }


def test_a_finished_run_is_left_alone_or_trained_longer(config, tmp_path):
    config["train"] |= {"schedule": "constant", "warmup": 0}
    before = snapshot(qlora_kit.train(config))
    assert snapshot(qlora_kit.train(config)) == before
    whole = qlora_kit.train(config, "train.epochs=2", f"output_dir={tmp_path}/whole")
    assert adapter_bytes(qlora_kit.train(config, "train.epochs=2")) == adapter_bytes(whole)


def test_another_run_is_refused_by_its_difference_and_nothing_is_deleted(config, family, tmp_path):
    before = snapshot(qlora_kit.train(config))
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.pairs(22, seed=1))
    differences = {
        "lora.r=8": "lora.r was 4, and is now 8",
        f"data.train={other}": "training data.* changed",
        f"model={family('tied')[0]}": "base model changed",
        "train.max_steps=2": "6 steps, and now 2",
    }
    for override, message in differences.items():
        with pytest.raises(UserError, match=message):
            qlora_kit.train(config, override)
    with pytest.raises(UserError, match="No data file"):
        qlora_kit.train(config, "data.train=missing.jsonl", restart=True)
    assert snapshot(tmp_path / "run") == before
    (tmp_path / "run/notes.txt").write_text("mine")
    assert len(qlora_kit.train(config, "train.max_steps=2", restart=True).metrics) == 2
    assert (tmp_path / "run/notes.txt").exists() and not (tmp_path / "run/checkpoints/step-6").exists()


def test_a_folder_that_isnt_ours_is_refused(config_file, tmp_path, capsys):
    before = snapshot(tmp_path)
    assert main(["train", config_file, f"output_dir={tmp_path}", "--restart"]) == 2
    assert "not from a qlora-kit run" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_two_processes_cant_write_to_one_run(config, tmp_path):
    process = kill_trial.start(config, "train.epochs=1000")
    try:
        kill_trial.wait_for(process, lambda: kill_trial.steps_logged(tmp_path / "run"))
        with pytest.raises(UserError, match="Another process"):
            qlora_kit.train(config, "train.epochs=1000", restart=True)
    finally:
        process.kill()


def test_a_full_disk_loses_nothing_that_was_saved(config, tmp_path):
    whole, real = qlora_kit.train(config, f"output_dir={tmp_path}/whole"), qlora_kit.runs.checkpoints.save_file

    def fills_up(tensors, path):
        real(tensors, path)
        if "step-4" in str(path):
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("qlora_kit.runs.checkpoints.save_file", fills_up), pytest.raises(UserError, match="No space"):
        qlora_kit.train(config, "train.save_every=2")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-2"]
    assert adapter_bytes(qlora_kit.train(config)) == adapter_bytes(whole)


def test_a_damaged_checkpoint(config, tmp_path, capsys):
    whole = qlora_kit.train(config, f"output_dir={tmp_path}/whole")
    interrupted(config, 4, "train.save_every=2")
    path = tmp_path / "run/checkpoints/step-4/tensors.safetensors"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    shutil.copytree(tmp_path / "run", tmp_path / "worse")
    run = qlora_kit.train(config)
    assert "step-4 is damaged" in capsys.readouterr().err
    assert (losses(run), adapter_bytes(run)) == (losses(whole), adapter_bytes(whole))
    assert list((run.path / "checkpoints").glob("damaged-step-4*"))

    (tmp_path / "worse/checkpoints/step-2/state.json").write_text("{")
    before = snapshot(tmp_path / "worse")
    with pytest.raises(UserError, match="no whole one"):
        qlora_kit.train(config, f"output_dir={tmp_path}/worse")
    assert snapshot(tmp_path / "worse") == before


def test_a_newer_format_is_refused(config, tmp_path):
    path = qlora_kit.train(config).path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="newer qlora-kit"):
        qlora_kit.train(config)


def test_no_tensor_outlives_a_step_or_a_run(config):
    def tensors():
        gc.collect()
        return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())

    qlora_kit.train(config)
    before, during = tensors(), []
    with mock.patch.object(
        Tracker, "log", lambda self, figures: figures["step"] in (3, 30) and during.append(tensors())
    ):
        qlora_kit.train(config, "train.epochs=5", restart=True)
    assert during[0] == during[1] > before == tensors()
