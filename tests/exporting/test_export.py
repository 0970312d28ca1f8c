import errno
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.exporting.merge import Merged

import tiny

IDS = torch.arange(4, 300, 7)[None]


@torch.no_grad()
def kl(trained, exported, ids=IDS):
    p, q = (model(ids).logits.float().log_softmax(-1) for model in (trained, exported))
    return torch.nn.functional.kl_div(q[0], p[0], log_target=True, reduction="batchmean").item()


def read(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()


@pytest.mark.parametrize("name", ["llama", "tied", "qwen2", "gemma3", "phi3", "gpt2", "hybrid"])
def test_the_merged_model_is_the_trained_one(config, family, tmp_path, name):
    model = family(name)[0]
    run = qlora_kit.train(config, f"model={model}", "lora.rslora=true")
    result = qlora_kit.export(run, tmp_path / "out")
    trained = tiny.stock_tuned(model, run.path / "adapter")
    assert kl(trained, read(tmp_path / "out")) < 1e-3
    assert result.kl < 1e-3 and result.bytes == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())

    qlora_kit.export(run, tmp_path / "original", onto="original", check=False)
    assert kl(tiny.stock_tuned(model, run.path / "adapter", kind="none"), read(tmp_path / "original")) < 1e-3
    assert kl(trained, read(tmp_path / "original")) > 3e-3


def test_it_stands_alone_with_its_template_and_every_stop_token(config, tmp_path, monkeypatch):
    model = shutil.copytree(config["model"], tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2], "do_sample": True, "top_p": 0.5}))
    monkeypatch.setattr("qlora_kit.weights.shards.SHARD_BYTES", 1)
    assert main(["export", str(qlora_kit.train(config, f"model={model}").path), str(tmp_path / "out")]) == 0
    shutil.rmtree(model)
    script = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(".")
tokenizer = transformers.AutoTokenizer.from_pretrained(".")
print([model.generation_config.eos_token_id, model.generation_config.top_p, str(model.dtype), tokenizer.chat_template])
assert "qlora_kit" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "out", text=True)
    assert printed.strip() == str([[2, 1], 0.5, "torch.bfloat16", tiny.CHATML])
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert not any(str(tmp_path) in (tmp_path / "out" / name).read_text() for name in ("README.md", "config.json"))


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize("count", [2, 150])  # with and without room in the embeddings
def test_added_tokens_are_trained_saved_merged_and_reloaded(config, family, tmp_path, name, count):
    tokens = [f"<t{n}>" for n in range(count)]
    config["model"], config["train"] = family(name)[0], {"max_steps": 60, "learning_rate": 0.02, "samples": 1}
    config["data"] = {
        "train": [{"prompt": "red", "completion": tokens[0]}, {"prompt": "blue", "completion": tokens[-1]}],
        "added_tokens": tokens,
    }
    run = qlora_kit.train(config)
    assert qlora_kit.export(run, tmp_path / "out").kl < 1e-3
    assert AutoTokenizer.from_pretrained(tmp_path / "out").tokenize(tokens[-1]) == tokens[-1:]
    for model in (run, tmp_path / "out"):
        assert [qlora_kit.chat(model, prompt) for prompt in ("red", "blue")] == [tokens[0], tokens[-1]]
    exported = read(tmp_path / "out")
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (name == "tied")


def test_a_float32_base_trained_in_bfloat16_keeps_its_4_bit_codes(config, tmp_path):
    model = read(config["model"])
    for parameter in model.parameters():
        parameter.data *= 1 + 0.01 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    run = qlora_kit.train(config, f"model={tmp_path / 'model'}", "quantization.compute_dtype=bfloat16")
    codes = [
        qlora_kit.load(run, dtype=dtype).model.model.layers[0].mlp.up_proj.weight.data
        for dtype in ("bfloat16", "float32")
    ]
    assert torch.equal(*codes)
    assert qlora_kit.export(run, tmp_path / "out").kl < 1e-3


def test_another_trainers_adapter(family, tmp_path):
    model = family("llama")[0]
    targets = ["v_proj", "up_proj", "lm_head", "embed_tokens"]
    adapter = tiny.random_adapter(
        model, tmp_path / "a", target_modules=targets, rank_pattern={"v_proj": 2}, alpha_pattern={"up_proj": 30}
    )
    qlora_kit.export(adapter, tmp_path / "out")
    assert kl(tiny.stock_tuned(model, adapter, kind="none"), read(tmp_path / "out")) < 1e-3


def test_fp8(config, tmp_path):
    run = qlora_kit.train(config)
    qlora_kit.export(run, tmp_path / "out", "fp8")
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert tensors["model.layers.0.mlp.up_proj.weight_scale"].shape == (128, 1)
    exported = read(tmp_path / "out", quantization_config=CompressedTensorsConfig(dequantize=True))
    assert kl(tiny.stock_tuned(config["model"], run.path / "adapter"), exported) < 0.03
    assert 0 < qlora_kit.compare(run, tmp_path / "out", config["data"]["train"], dtype="float32").kl < 0.03


def test_nothing_is_overwritten(config, tmp_path):
    run = qlora_kit.train(config)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(run.path)
    before = sorted(tmp_path.rglob("*"))
    for destination in ("full", "full/notes.txt", "run", "run/adapter/x", "link/x", ".", f"{config['model']}/x"):
        with pytest.raises(UserError, match=r"already exists|lies inside"):
            qlora_kit.export(run, tmp_path / destination)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_broken_or_failed_export_leaves_nothing(config, tmp_path, monkeypatch):
    run = qlora_kit.train(config)
    before = sorted(tmp_path.iterdir())
    with monkeypatch.context() as patch, pytest.raises(UserError, match="broken"):
        patch.setattr(Merged, "_merged", lambda self, key: self.base.reader.dense(key))
        qlora_kit.export(run, tmp_path / "out")
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(UserError, match="No space left"):
        qlora_kit.export(run, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == before


def test_a_base_that_has_changed_stops_export_and_loading(config, tmp_path):
    model = shutil.copytree(config["model"], tmp_path / "model")
    run = qlora_kit.train(config, f"model={model}")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    for use in (qlora_kit.load, lambda run: qlora_kit.export(run, tmp_path / "out")):
        with pytest.raises(UserError, match="has changed"):
            use(run)


@pytest.mark.parametrize("format", ["merged", "fp8", "gguf"])
def test_a_broken_export_is_not_kept_even_if_it_fits_in_no_memory(config, tmp_path, monkeypatch, format):
    run, right = qlora_kit.train(config), Merged._merged
    monkeypatch.setattr(Budget, "can_load", lambda *_: False)
    monkeypatch.setattr(Merged, "_merged", lambda self, key: right(self, key) * (-30 if "down_proj" in key else 1))
    with pytest.raises(UserError, match="That is broken"):
        qlora_kit.export(run, tmp_path / "exports/out", format)
    assert not any((tmp_path / "exports").iterdir())
