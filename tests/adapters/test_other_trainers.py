"""Adapters that stock PEFT made, with all that it can put in one."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import qlora_kit
from qlora_kit import UserError

import tiny
from driving import losses

IDS = torch.arange(4, 440, 7)[None]
TARGETS = ["q_proj", "down_proj"]
KINDS = {
    "changed embeddings": {"changes_ends": True},
    "a grown vocabulary": {"changes_ends": True, "vocabulary": 460},
    "a cut vocabulary": {"changes_ends": True, "vocabulary": 440},
    "grown, with LoRA on the ends": {
        "changes_ends": True,
        "vocabulary": 460,
        "target_modules": ["embed_tokens", "lm_head"],
    },
    "modules to save": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "grown, with modules to save": {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 460},
    "LoRA on the head": {"target_modules": ["lm_head", *TARGETS]},
    "DoRA": {"use_dora": True, "target_modules": ["embed_tokens", *TARGETS]},
    "rows out of order": {"trainable_token_indices": [200, 11, 95]},
}


def made_by_peft(base, folder, changes_ends=False, vocabulary=None, **settings):
    """Returns the model that was saved."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    for end in {model.model.embed_tokens.weight, model.lm_head.weight} if changes_ends else ():
        end.data += 0.05 * torch.randn_like(end)
    model = get_peft_model(
        model, LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": TARGETS} | settings)
    )
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder, save_embedding_layers=changes_ends)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_merges_and_trains_on(config, family, tmp_path, name, kind):
    base, folder = family(name)[0], tmp_path / "adapter"
    stock = made_by_peft(base, folder, **KINDS[kind])
    assert tiny.error(logits(qlora_kit.load(folder, dtype="float32").model), logits(stock)) < 1e-5
    qlora_kit.export(folder, tmp_path / "out", check=False)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert (
        tiny.error(logits(exported), logits(stock))
        < 0.02
        < tiny.error(logits(exported)[..., :440], logits(tiny.stock_model(base, kind="none"))[..., :440])
    )

    data = config["data"]["eval"] = config["data"]["train"]
    lender = qlora_kit.load(base, quantization="nf4", dtype="float32")
    untouched = logits(lender.model)
    config |= {"model": base, "lora": {"init_from": str(folder)}}
    run = qlora_kit.train(config, "train.max_steps=2", base=lender)
    assert torch.equal(logits(lender.model), untouched)
    saved = tiny.stock_model(base)
    saved.resize_token_embeddings(KINDS[kind].get("vocabulary", 448))
    saved = PeftModel.from_pretrained(saved, run.path / "adapter").eval()
    loss = tiny.stock_loss(saved, tiny.examples_of(qlora_kit.inspect(config)), backward=False)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
    if "vocabulary" not in KINDS[kind]:
        scored, true_base = (
            qlora_kit.eval(model, data, limit=3) for model in (qlora_kit.load(run, dtype="float32"), lender)
        )
        assert scored.to_json()["base"]["train"]["loss"] == pytest.approx(true_base.results["train"]["loss"], rel=1e-5)


def test_modules_that_are_trained_whole_train_in_bfloat16(config, tmp_path):
    made_by_peft(config["model"], tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head", "input_layernorm"])
    config["lora"] = {"init_from": str(tmp_path / "adapter")}
    narrow = qlora_kit.train(config, "quantization.compute_dtype=bfloat16", f"output_dir={tmp_path}/narrow")
    assert losses(narrow) == pytest.approx(losses(qlora_kit.train(config)), rel=0.02)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"target_modules": ["lm_head"]}], ids=["DoRA", "head"])
def test_dropout_applies_to_every_kind_of_layer(config, tmp_path, settings):
    made_by_peft(config["model"], tmp_path / "adapter", **settings)
    config["lora"], config["train"]["max_steps"] = {"init_from": str(tmp_path / "adapter")}, 1
    dropped = qlora_kit.train(config, "lora.dropout=0.5", f"output_dir={tmp_path}/dropped")
    assert losses(dropped) != pytest.approx(losses(qlora_kit.train(config)), rel=1e-5)


def test_pissa_is_refused_without_a_read_back_too(family, tmp_path):
    made_by_peft(family("llama")[0], tmp_path / "adapter", init_lora_weights="pissa")
    for format in ("merged", "adapter"):
        with pytest.raises(UserError, match="pissa"):
            qlora_kit.export(tmp_path / "adapter", tmp_path / "out", format, check=False)


def test_one_from_another_machine_with_a_config_beside_it(family, tmp_path):
    base, folder = family("llama")[0], tmp_path / "adapter"
    stock = made_by_peft(base, folder)
    shutil.copy(f"{base}/config.json", folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "/workspace/base"}))
    with pytest.raises(UserError, match="--base"):
        qlora_kit.load(folder)
    assert tiny.error(logits(qlora_kit.load(folder, base=base, dtype="float32").model), logits(stock)) < 1e-5
