"""Nothing that a user made is deleted, and damage is noticed."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main

import tiny
from driving import adapter_bytes, interrupted, losses, snapshot


def contents(folder):
    return {path.relative_to(folder): data for path, data in snapshot(folder).items() if path.name != ".lock"}


def loss(model, config, **options):
    return qlora_kit.eval(model, config["data"]["train"], dtype="float32", with_base=False, **options).results["train"][
        "loss"
    ]


def test_a_restart_moves_the_run_aside_even_if_the_new_one_fails(config, capsys):
    run = qlora_kit.train(config)
    expected = loss(run, config)
    for name in ("eval/notes.txt", "checkpoints/mine.bin"):
        (run.path / name).write_text("mine")
    before = contents(run.path)
    with mock.patch("qlora_kit.runs.checkpoints.save_file", side_effect=OSError("full")), pytest.raises(UserError):
        qlora_kit.train(config, "lora.r=2", restart=True)
    assert contents(run.path / "earlier/1") == before
    assert f"now in {run.path}/earlier/1" in capsys.readouterr().err
    assert loss(run.path / "earlier/1", config) == expected


def test_a_finished_adapter_survives_its_extension(config):
    run = qlora_kit.train(config)
    finished, curve = adapter_bytes(run), losses(run)
    interrupted(config, 8, "train.epochs=2")
    assert adapter_bytes(run) == adapter_bytes(qlora_kit.train(config)) == finished
    assert qlora_kit.eval(run, config["data"]["train"], limit=2).to_json()["settings"]["step"] == 6

    assert adapter_bytes(qlora_kit.train(config, "train.epochs=2")) != finished
    assert "step 12" in str(qlora_kit.eval(run, config["data"]["train"], limit=2))
    original = qlora_kit.train(config)
    assert (adapter_bytes(original), losses(original)) == (finished, curve)


def test_without_checkpoints_a_run_is_not_started_over(config, tmp_path):
    run = qlora_kit.train(config)
    shutil.rmtree(run.path / "checkpoints")
    before = snapshot(run)
    with pytest.raises(UserError, match=f"no checkpoint.*lora.init_from={run.path}"):
        qlora_kit.train(config, "train.epochs=2")
    assert snapshot(run) == before
    assert qlora_kit.train(config, f"lora.init_from={run.path}", f"output_dir={tmp_path}/next").metrics


def test_files_that_a_user_put_among_ours_stay(config):
    interrupted(config, 2)
    run = Path(config["output_dir"])
    (run / "adapter/README.md").write_text("my card")
    (run / "checkpoints/step-2/notes.txt").write_text("mine")
    qlora_kit.train(config, "train.save_every=1", "train.keep_checkpoints=3")
    assert (run / "earlier/1/adapter/README.md").read_text() == "my card"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2", "step-4", "step-5", "step-6"]


def test_a_checkpoint_is_a_model_even_outside_its_run(config, tmp_path):
    config["train"] |= {"schedule": "constant", "warmup": 0}
    short = qlora_kit.train(config, "train.max_steps=2", f"output_dir={tmp_path}/short")
    run = qlora_kit.train(config, "train.save_every=2", "train.keep_checkpoints=null")
    assert loss(run.path / "checkpoints/step-2", config) == loss(short, config)
    assert json.loads((run.path / "eval/1/results.json").read_text())["settings"]["step"] == 2
    kept = shutil.move(run.path / "checkpoints/step-2", tmp_path / "kept")
    assert qlora_kit.export(kept, tmp_path / "out").kl < 1e-3


def zeroed(data):
    return data[: len(data) // 2] + bytes(16) + data[len(data) // 2 + 16 :]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("adapter_model.safetensors", lambda data: data[:-100]),
        ("adapter_model.safetensors", zeroed),
        ("chat_template.jinja", lambda data: b""),
        ("tokenizer.json", zeroed),
        ("qlora_kit.json", lambda data: b"{}"),
    ],
)
def test_a_damaged_adapter_is_refused_and_made_again(config, name, damage):
    run = qlora_kit.train(config)
    path = run.path / "adapter" / name
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(UserError, match=name):
        qlora_kit.load(run)
    qlora_kit.train(config)
    assert path.read_bytes() == whole
    assert (run.path / "earlier/1/adapter" / name).read_bytes() == damage(whole)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(b"\xff\0\n[]\n" + path.read_bytes()[200:])]
)
def test_damaged_metrics_cost_no_training(config, config_file, tmp_path, capsys, damage):
    whole = qlora_kit.train(config, f"output_dir={tmp_path}/whole")
    interrupted(config, 4)
    damage(tmp_path / "run/metrics.jsonl")
    run = qlora_kit.train(config)
    assert "metrics.jsonl is damaged or missing" in capsys.readouterr().err
    assert (adapter_bytes(run), losses(run)[-2:]) == (adapter_bytes(whole), losses(whole)[-2:])
    damage(tmp_path / "run/metrics.jsonl")
    assert main(["train", config_file]) == 0
    assert "6 steps" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2, "steps": "many"}', None])
def test_a_damaged_run_json_is_explained(config, text):
    run = qlora_kit.train(config)
    expected, path = loss(run, config), run.path / "run.json"
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(UserError, match=r"run\.json is damaged.*lora\.init_from"):
        qlora_kit.train(config)
    assert loss(run, config) == expected
    qlora_kit.train(config, "train.max_steps=1", restart=True)
    assert loss(run.path / "earlier/1", config) == expected


def test_a_new_run_goes_on_as_its_parent_left_off(config, tmp_path):
    config["data"]["eval"] = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.pairs(6, seed=5))
    parent = qlora_kit.train(
        config, "data.system=the red bridge", "quantization.type=fp4", "quantization.block_size=32"
    )
    del config["quantization"]
    child = qlora_kit.train(config, f"lora.init_from={parent.path}", f"output_dir={tmp_path}/child")
    assert child.metrics[0]["eval_loss_before"] == pytest.approx(parent.metrics[-1]["eval_loss"], rel=1e-6)

    settings = [
        f"lora.init_from={parent.path}",
        f"output_dir={tmp_path}/other",
        "data.system=null",
        "quantization.type=nf4",
    ]
    other = qlora_kit.load(qlora_kit.train(config, *settings))
    assert (other.source.system, other.base.quantization.type) == (None, "nf4")
    assert "bridge" not in (tmp_path / "other/adapter/chat_template.jinja").read_text()


def test_the_parent_stays_if_training_only_harms_it(config, tmp_path, capsys):
    config["data"]["eval"] = config["data"]["train"]
    parent = qlora_kit.train(config, "train.epochs=8")
    settings = [f"lora.init_from={parent.path}", f"output_dir={tmp_path}/child", "train.learning_rate=1"]
    settings += ["train.patience=1", "train.eval_every=1"]
    assert adapter_bytes(qlora_kit.train(config, *settings)) == adapter_bytes(parent)
    capsys.readouterr()
    qlora_kit.train(config, *settings)
    advice = capsys.readouterr().err
    assert "lora.init_from" in advice and "max_steps" not in advice


def test_a_base_that_has_moved(config, family, tmp_path):
    model = shutil.copytree(config["model"], tmp_path / "model")
    run = qlora_kit.train(config, f"model={model}")
    expected = loss(run, config)
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--base"):
        qlora_kit.load(run)
    with pytest.raises(UserError, match="is not the model"):
        qlora_kit.load(run, base=family("granite")[0])
    assert loss(run, config, base=moved) == expected
    assert main(["export", str(run.path), str(tmp_path / "out"), "--base", str(moved)]) == 0
