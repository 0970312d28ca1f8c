"""The families that people fine-tune today, tiny and in their hub classes, against stock transformers and PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qlora_kit
from qlora_kit import UserError
from qlora_kit.engine.memory.recomputation import Recomputation

import families
import sweep
import tiny
from driving import adapter_bytes, interrupted, losses, prepared

TODAYS = "qwen3_5 qwen3_vl gemma3 gemma4 mistral3 muse_glimmer lfm2 granitemoehybrid nemotron_h".split()
PATHS = dict.fromkeys([*TODAYS, "falcon_h1", "gpt_oss", "deepseek_v3", "phimoe", "diffllama"], "packed")
PATHS |= dict.fromkeys(["llama4", "bloom"], "packed, with padded attention")


def config_of(kind, folder, **changes):
    return sweep.config_for(families.make_model(folder / "model", kind, **changes), folder)


@pytest.mark.parametrize("kind", PATHS)
def test_loss_gradients_adapter_and_export_agree_with_stock(tmp_path, kind):
    config = config_of(kind, tmp_path)
    run = qlora_kit.train(config)
    for recomputing in (None, Recomputation(2, slices=2)):
        path = sweep.compare_with_stock(kind, config["model"], run, 1e-4, recomputing)
        assert path.partition("; not with our")[0] == PATHS[kind]
    assert "stock PEFT loses" not in path
    sweep.compare_export(kind, config["model"], run, tmp_path)


def test_chunked_windows(tmp_path):
    config = config_of("llama4", tmp_path, attn_temperature_tuning=False)
    assert sweep.compare_with_stock("llama4", config["model"], qlora_kit.train(config), 1e-4) == "packed"


@pytest.mark.parametrize("kind", TODAYS)
def test_it_resumes_bit_for_bit_and_exports_in_fp8(tmp_path, kind):
    config, settings = config_of(kind, tmp_path), ["lora.dropout=0.1", "train.samples=1"]
    whole = qlora_kit.train(config, *settings, f"output_dir={tmp_path}/whole")
    interrupted(config, 1, *settings)
    assert adapter_bytes(qlora_kit.train(config, *settings)) == adapter_bytes(whole)
    assert qlora_kit.export(whole, tmp_path / "fp8", "fp8").kl < 0.25


def test_the_towers_are_not_loaded_and_are_exported_as_they_were(tmp_path):
    config = config_of("gemma4", tmp_path)
    model = Path(config["model"])
    stored = {key: tensor.clone() for key, tensor in load_file(model / "model.safetensors").items()}
    towers = {key: tensor.float() * 1.001 for key, tensor in stored.items() if "language_model" not in key}
    save_file(stored | towers, model / "model.safetensors", {"format": "pt"})
    (model / "processor_config.json").write_text("{}")
    run = qlora_kit.train(config)
    held = {name: p.untyped_storage().nbytes() for name, p in qlora_kit.load(run).model.named_parameters()}
    assert max(size for name, size in held.items() if "vision" in name or "audio" in name) <= 4
    exported = load_file(qlora_kit.export(run, tmp_path / "out").path / "model.safetensors")
    assert len(towers) > 50 and all(torch.equal(exported[key], tensor) for key, tensor in towers.items())
    assert (tmp_path / "out/processor_config.json").exists()


def test_an_adapter_of_the_text_only_class_opens_and_is_exported_for_the_whole_one(tmp_path):
    model = families.make_model(tmp_path / "model", "qwen3_5")
    lora = LoraConfig(r=4, target_modules=["in_proj_qkv", "q_proj", "down_proj"], init_lora_weights=False)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), lora).eval()
    stock.save_pretrained(tmp_path / "text")
    expected = pytest.approx(sweep.stock_loss(stock, tiny.forest()), rel=1e-5)
    assert sweep.stock_loss(qlora_kit.load(tmp_path / "text", dtype="float32").model, tiny.forest()) == expected
    whole = sweep.stock_model(model, "qwen3_5")
    whole.load_adapter(str(qlora_kit.export(tmp_path / "text", tmp_path / "out", "adapter").path))
    assert sweep.stock_loss(whole, tiny.forest()) == expected


def test_tables_on_the_host_change_nothing(tmp_path, monkeypatch):
    config = config_of("gemma4", tmp_path, hidden_size_per_layer_input=32)
    expected, before = losses(qlora_kit.train(config)), qlora_kit.plan(config, "train.memory_limit=1GiB", device="cuda")
    monkeypatch.setattr("qlora_kit.engine.memory.budget.SHARE_OF_WEIGHTS", 0)
    after = qlora_kit.plan(config, "train.memory_limit=1GiB", device="cuda")
    part = "embeddings, head and other unquantized weights"
    assert before.parts[part] - after.parts[part] == 448 * 4 * 32 * 4
    monkeypatch.setattr(
        "qlora_kit.engine.memory.budget.Budget.place_lookups",
        lambda _, base, room: setattr(base, "has_lookups_on_host", True),
    )
    assert losses(qlora_kit.train(config, restart=True)) == expected


def test_sharp_attention_still_packs_in_bfloat16(tmp_path):
    config = config_of("gemma4", tmp_path, head_dim=256, global_head_dim=512)
    assert str(prepared(qlora_kit.train(config), dtype="bfloat16").paths) == "packed"


def test_fp8_with_a_scale_for_each_tensor(tmp_path):
    config = config_of("mistral3", tmp_path)
    twin, fp8 = Path(config["model"]), shutil.copytree(config["model"], tmp_path / "fp8")
    dense = {key: tensor.float() for key, tensor in load_file(twin / "model.safetensors").items()}
    stored = dict(dense)
    for key in [key for key in dense if key.endswith("_proj.weight") and "language_model" in key]:
        scale = dense[key].abs().max() / 448
        stored[key], stored[f"{key}_scale_inv"] = (dense[key] / scale).to(torch.float8_e4m3fn), scale
        stored[key.replace("weight", "activation_scale")], dense[key] = torch.tensor(1.0), stored[key].float() * scale
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, fp8 / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    (fp8 / "config.json").write_text(
        json.dumps(json.loads((twin / "config.json").read_text()) | {"quantization_config": scheme})
    )
    expected = losses(qlora_kit.train(config, "quantization.type=none"))
    assert losses(qlora_kit.train(config, f"model={fp8}", restart=True)) == pytest.approx(expected, rel=1e-5)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="see later ones"):
        qlora_kit.train(config_of("bert", tmp_path, is_decoder=False))
