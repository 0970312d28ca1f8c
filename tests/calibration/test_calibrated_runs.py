import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

import qlora_kit
from qlora_kit import UserError
from qlora_kit.calibration import sample
from qlora_kit.weights.quantized import dense_weight

import families
import sweep
import tiny
from driving import adapter_bytes, interrupted, losses


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sample, "FEWEST_WANTED", 2000)
    return tmp_path / "cache"


@pytest.fixture
def config(config, cache, tmp_path):
    config["quantization"]["rounding"] = "calibrated"
    config["data"]["train"] = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.pairs(150))
    config["train"]["max_steps"] = 3
    return config


def kl_of_base(model, run, tmp_path):
    """Calibrated, as a share of plain."""
    unseen, exact = (
        tiny.write_jsonl(tmp_path / "unseen.jsonl", tiny.pairs(40, 5)),
        qlora_kit.load(model, dtype="float32"),
    )
    tuned = qlora_kit.load(run, dtype="float32")
    with tuned.without_adapter():
        ours = qlora_kit.compare(exact, tuned, unseen).kl
    return ours / qlora_kit.compare(exact, qlora_kit.load(model, quantization="nf4", dtype="float32"), unseen).kl


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_it_beats_plain_rounding_and_stock_libraries_load_it(config, family, tmp_path, name):
    config["model"] = family(name)[0]
    run = qlora_kit.train(config)
    assert kl_of_base(config["model"], run, tmp_path) < 0.4
    base = tiny.stock_model(run.path / "calibrated-base", kind="none")
    state = next(m.weight.quant_state for m in base.modules() if type(m).__name__ == "Linear4bit")
    assert (state.quant_type, state.blocksize, state.nested) == ("nf4", 64, True)
    examples, stock = tiny.forest(), PeftModel.from_pretrained(base, run.path / "adapter")
    ours = qlora_kit.load(run, dtype="float32").engine.score(examples)
    loss = -sum(logprobs.sum() for logprobs, _ in ours) / sum(len(logprobs) for logprobs, _ in ours)
    assert loss == pytest.approx(tiny.stock_loss(stock, examples, backward=False), rel=1e-5)
    merged = tiny.stock_model(qlora_kit.export(run, tmp_path / "merged").path, kind="none")
    assert loss == pytest.approx(tiny.stock_loss(merged, examples, backward=False), rel=2e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gpt_oss", "gemma4", "bloom"])
def test_experts_recurrent_layers_towers_and_the_padded_path(config, tmp_path, kind):
    config["model"] = families.make_model(tmp_path / "model", kind)
    run = qlora_kit.train(config, "train.max_steps=1")
    assert kl_of_base(config["model"], run, tmp_path) < 0.75
    assert qlora_kit.export(run, tmp_path / "merged").kl < 0.02
    if kind == "gemma4":
        assert type(sweep.stock_model(run.path / "calibrated-base", kind)).__name__ == "Gemma4ForConditionalGeneration"


def test_with_too_little_data_it_is_plain_rounding(config, tmp_path):
    run = qlora_kit.train(config | {"data": {"train": tiny.pairs(2)}})
    ours, plain = (
        qlora_kit.load(run, dtype="float32"),
        qlora_kit.load(config["model"], quantization="nf4", dtype="float32"),
    )
    for name in plain.base.linears:
        layers = ours.model.get_submodule(name).base_layer, plain.model.get_submodule(name)
        assert torch.equal(*(dense_weight(layer, torch.float32) for layer in layers))


def test_the_same_codes_serve_a_sweep_a_resumed_run_and_a_later_one(config, cache, tmp_path, capsys):
    whole = qlora_kit.train(config, f"output_dir={tmp_path}/whole")
    qlora_kit.train(config, f"output_dir={tmp_path}/other", "lora.r=2", "train.seed=5")
    interrupted(config, 1)
    shutil.rmtree(cache)
    assert adapter_bytes(qlora_kit.train(config)) == adapter_bytes(whole)
    del config["quantization"]
    later = qlora_kit.train(
        config | {"data": {"train": tiny.pairs(9, 3)}}, f"lora.init_from={whole.path}", restart=True
    )
    assert capsys.readouterr().err.count("Calibrating the base") == 1
    folders = [whole.path, tmp_path / "other", later.path, later.path / "earlier/1"]
    assert len({(folder / "calibrated-base/model.safetensors").read_bytes() for folder in folders}) == 1
    assert qlora_kit.load(next((whole.path / "checkpoints").iterdir())).base.calibrated


def test_an_exported_adapter_brings_its_base_and_a_lost_one_is_noticed(config, cache, tmp_path):
    run = qlora_kit.train(config)
    export = qlora_kit.export(run, tmp_path / "adapter", "adapter").path
    assert not [path for path in export.rglob("*.json") if str(Path(config["model"]).parent) in path.read_text()]
    for folder in (export, run.path / "adapter"):
        code = re.search(r"```python\n(.*?)\n\ntokenizer", (folder / "README.md").read_text(), re.S)[1]
        exec(code.replace('"."', json.dumps(str(folder))), names := {})
        assert "Linear4bit" in repr(names["model"])
    shutil.rmtree(cache)
    weights = run.path / "calibrated-base/model.safetensors"
    damaged = weights.read_bytes()[:-8] + bytes(8)
    weights.unlink()
    weights.write_bytes(damaged)
    assert qlora_kit.load(export, base=config["model"]).base.calibrated
    for use in (lambda: qlora_kit.load(run), lambda: qlora_kit.train(config, "train.max_steps=4")):
        with pytest.raises(UserError, match="missing or damaged"):
            use()


def test_what_is_refused(config):
    with pytest.raises(UserError, match="rounded at load"):
        qlora_kit.train(config, "quantization.type=none")
    run = qlora_kit.train(config, "quantization.rounding=nearest")
    info = json.loads((run.path / "run.json").read_text())
    del info["settings"]["quantization.rounding"]  # as in format 1
    (run.path / "run.json").write_text(json.dumps(info))
    with pytest.raises(UserError, match="rounding was 'nearest'"):
        qlora_kit.train(config, "train.max_steps=4")
    assert len(losses(run)) == 3
