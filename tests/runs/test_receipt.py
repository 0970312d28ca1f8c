"""A finished run answers at once, but only while all is as it was left."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import qlora_kit
from qlora_kit import UserError

from driving import adapter_bytes

lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="older Pythons import everything at once")


def run_command(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qlora_kit", *words], capture_output=True, text=True, check=True
    )
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@lazy_imports
def test_a_finished_run_does_not_start_pytorch(config_file):
    run = qlora_kit.train(config_file)
    done, imported = run_command("train", config_file)
    assert "is finished. Raise train.epochs" in done.stderr and done.stdout.strip() == str(run)
    assert "pydantic" in imported and "torch" not in imported


@lazy_imports
def test_inspect_does_not_start_what_only_weights_need(config_file):
    _, imported = run_command("inspect", config_file)
    assert "torch" in imported and "bitsandbytes.functional" not in imported and "peft.tuners" not in imported


def rewrite(path, old, new):
    """With the same size and date."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_change_is_noticed(config, tmp_path):
    config["model"] = str(shutil.copytree(config["model"], tmp_path / "model"))
    run = qlora_kit.train(config)
    finished = adapter_bytes(run)
    with mock.patch("qlora_kit.training.trainer.train") as slowly:
        assert qlora_kit.train(config).path == run.path and not slowly.called

    with pytest.raises(UserError, match=r"lora\.r was 4"):
        qlora_kit.train(config, "lora.r=2")
    for path, old, new in (
        (Path(config["data"]["train"]), b'"prompt": "', b'"prompt":"x'),
        (tmp_path / "model/config.json", b'"use_cache": true', b'"use_cache":false'),
    ):
        rewrite(path, old, new)
        with pytest.raises(UserError, match="changed"):
            qlora_kit.train(config)
        rewrite(path, new, old)
        qlora_kit.train(config)

    rewrite(run.path / "adapter/adapter_model.safetensors", finished[-64:], bytes(64))
    assert adapter_bytes(qlora_kit.train(config)) == finished
