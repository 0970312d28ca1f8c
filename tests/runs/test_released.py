"""Runs that a released commit made still open, score, resume and export. make_released.py made the archives."""

import json
import tarfile
from pathlib import Path

import pytest

import qlora_kit
from qlora_kit.training.run import Run

import tiny
from driving import losses, snapshot, weights
from make_released import MADE_IN, RUNS


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """What was expected of each run, which now lies in the current folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        path.write_text(path.read_text().replace(str(MADE_IN), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_scores_as_it_did_and_exports(stored, name):
    before = snapshot(name)
    qlora_kit.train(stored[name]["config"], *stored[name]["overrides"], f"output_dir={name}")
    assert snapshot(name) == before
    loss = qlora_kit.eval(name, "pairs.jsonl", limit=8, dtype="float32").results["pairs"]["loss"]
    assert loss == pytest.approx(stored[name]["loss"], rel=1e-5)
    assert qlora_kit.export(name, "merged").kl < 1e-3


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_as_it_would_have(stored, name, capsys):
    run = qlora_kit.train(stored[name]["config"], *stored[name]["overrides"], f"output_dir={name}-stopped")
    assert "Resuming after step 2" in capsys.readouterr().err
    assert losses(run) == pytest.approx(losses(Run(Path(name))), rel=1e-5)
    assert tiny.overall_error(weights(run), weights(Run(Path(name)))) < 1e-3


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_is_a_model(stored, name):
    before = snapshot(f"{name}-stopped/checkpoints")
    models = (f"{name}-stopped/checkpoints/step-2", f"{name}-stopped")
    got, expected = (qlora_kit.eval(model, "pairs.jsonl", limit=4, with_base=False) for model in models)
    assert (got.results, got.settings["step"]) == (expected.results, 2)
    assert snapshot(f"{name}-stopped/checkpoints") == before


def test_a_zeroed_block_is_noticed_without_a_checksum(stored):
    path = Path(next(iter(RUNS)), "adapter/adapter_model.safetensors")
    path.write_bytes(path.read_bytes()[:-8192] + bytes(4096) + path.read_bytes()[-4096:])
    with pytest.raises(qlora_kit.UserError, match="damaged"):
        qlora_kit.load(path.parent)
