"""Training on checkpoints that the compressed-tensors library made."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import qlora_kit
from qlora_kit import UserError
from qlora_kit.adapters.attaching import new_adapter
from qlora_kit.config import Lora
from qlora_kit.weights.quantized import Encoded

import tiny
from compressed import check_gradients, compress, dense_twin

SCHEMES = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4A16", "NVFP4", "MXFP4A16"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.make_model(
        tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=256, num_key_value_heads=4
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_gradient_matches_the_dense_twins(original, tmp_path, scheme):
    checkpoint = compress(original, tmp_path / "checkpoint", {scheme: ["Linear"]}, ["lm_head", "re:.*1.mlp.down_proj"])
    sizes = check_gradients(checkpoint, dense_twin(checkpoint, original, tmp_path / "twin"), tmp_path)
    weights = (sizes["dequantize"][1] - sizes["none"][1]) / 4
    assert weights == 2 * (4 * 128 * 128 + 3 * 128 * 256) - 128 * 256
    assert 8 * sizes["none"][0] / weights == pytest.approx(4.3 if "4" in scheme else 8.1, abs=0.25)


def test_dequantizing_to_16_bits_leaves_rope_exact(original, tmp_path):
    checkpoint = compress(original, tmp_path / "checkpoint", {"FP8": ["Linear"]})
    model = qlora_kit.load(checkpoint, quantization="dequantize", dtype="float16").model
    assert (model.dtype, model.model.rotary_emb.inv_freq.dtype) == (torch.float16, torch.float32)


def test_a_mix_of_schemes(original, tmp_path):
    checkpoint = compress(
        original, tmp_path / "checkpoint", {"FP8_DYNAMIC": ["re:.*self_attn.*proj"], "W4A16": ["re:.*mlp.*proj"]}
    )
    check_gradients(checkpoint, dense_twin(checkpoint, original, tmp_path / "twin"), tmp_path)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = change(config.get("quantization_config"))
    (folder / "config.json").write_text(json.dumps(config))


def test_older_spellings(original, tmp_path):
    checkpoint = compress(original, tmp_path / "checkpoint", {"FP8": ["Linear"]})
    twin = dense_twin(checkpoint, original, tmp_path / "twin")

    def older(settings):
        groups = {
            name: {k: v for k, v in group.items() if k != "format"} for name, group in settings["config_groups"].items()
        }
        return settings | {"config_groups": groups, "format": "naive-quantized", "quantization_status": "frozen"}

    edit_config(checkpoint, older)
    check_gradients(checkpoint, twin, tmp_path)


def test_qwen_style_block_fp8(original, tmp_path):
    checkpoint, twin = (shutil.copytree(original, tmp_path / name) for name in ("checkpoint", "twin"))
    stored, dense = load_file(f"{original}/model.safetensors"), load_file(f"{original}/model.safetensors")
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored[name].shape
        scales = 0.002 + 0.002 * torch.rand(-(-rows // 96), -(-columns // 96))  # the last blocks are ragged
        spread = scales.repeat_interleave(96, 0).repeat_interleave(96, 1)[:rows, :columns]
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        dense[name] = stored[name].float() * spread
    save_file(stored, checkpoint / "model.safetensors")
    save_file(dense, twin / "model.safetensors")
    edit_config(
        checkpoint, lambda _: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [96, 96]}
    )
    check_gradients(checkpoint, twin, tmp_path)


def test_a_run_on_fp8_exports_with_its_scales_applied(original, config, tmp_path):
    config["model"] = str(compress(original, tmp_path / "checkpoint", {"FP8_DYNAMIC": ["Linear"]}))
    run = qlora_kit.train(config)
    assert "type: none" in (run.path / "config.yaml").read_text()
    assert qlora_kit.export(run, tmp_path / "out").kl < 1e-3
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(f"{original}/model.safetensors").keys()
    with pytest.raises(UserError, match="needs a GPU"):
        qlora_kit.chat(run, "a", fp8_kernels=True)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "marlin-24",
                "config_groups": {"g": {"weights": {"a": 1}}},
            },
            "marlin-24",
        ),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_an_unreadable_format_is_refused_from_its_config_alone(original, config, tmp_path, settings, name):
    (tmp_path / "model").mkdir()
    shutil.copy(f"{original}/config.json", tmp_path / "model")
    edit_config(tmp_path / "model", lambda _: settings)
    with pytest.raises(UserError, match=name):
        qlora_kit.train(config, f"model={tmp_path / 'model'}")


def test_attaching_an_adapter_decompresses_nothing(original, tmp_path, monkeypatch):
    model = qlora_kit.load(compress(original, tmp_path / "checkpoint", {"FP8_DYNAMIC": ["Linear"]}))
    monkeypatch.setattr(Encoded, "dense", lambda _: pytest.fail("decompressed"))
    tuned = new_adapter(model.model, model.base, Lora(), [], seed=0)
    assert any(parameter.requires_grad for parameter in tuned.parameters())
