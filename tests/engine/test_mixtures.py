"""Tiny mixtures of experts in their hub classes, against stock PEFT on a twin that bitsandbytes rounded."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file

import qlora_kit
from qlora_kit import UserError
from qlora_kit.engine.memory.recomputation import Recomputation

import families
import sweep
import tiny
from driving import adapter_bytes, interrupted, losses, our_gradients, prepared, weights

MANY = {"num_local_experts": 64, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_moe": MANY,
    "qwen3_5_moe": {},
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_oss": {},
    "nemotron_h": {},
    "glm4_moe_lite": {},
    "mixtral": {},
    "granitemoe": {},
    "qwen3_vl_moe": {},
}
ROUNDED = r"layers\.\d+\..*(proj\w*|_mqa|per_layer_input_gate)(?<!_bias)(\.weight)?|model_projection.weight"


def config_of(kind, folder):
    model = families.make_model(folder / "model", kind, **FAMILIES[kind])
    if kind == "gpt_oss":  # its biases start as zeros
        rewrite(model, lambda tensors: {k: t + 0.1 * torch.randn_like(t) * ("bias" in k) for k, t in tensors.items()})
    return sweep.config_for(model, folder)


def rewrite(model, change):
    path = Path(model, "model.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path, {"format": "pt"})


def rounded_twin(kind, model):
    stock = sweep.stock_model(model, kind)
    for name, parameter in stock.named_parameters():
        is_left = re.search("visual|vision|audio|router|embed", name)
        if parameter.dim() > 1 and re.fullmatch(f".*({ROUNDED})", name) and not is_left:
            parameter.data = dequantize_4bit(*quantize_4bit(parameter.data, compress_statistics=True, quant_type="nf4"))
    return stock


@pytest.mark.parametrize("kind", FAMILIES)
def test_gradients_adapter_and_export_agree_with_the_rounded_twin(tmp_path, kind):
    config, examples = config_of(kind, tmp_path), tiny.forest(longest=50)
    run = qlora_kit.train(config)
    stock = PeftModel.from_pretrained(rounded_twin(kind, config["model"]), run.path / "adapter", is_trainable=True)
    expected_loss, expected = sweep.stock_loss(stock.eval(), examples, backward=True), tiny.gradients(stock)
    assert sum(".experts." in name for name in expected) >= 4
    assert not [name for name in expected if re.search(r"router|\.gate\.|expert_gate", name)]
    for recomputing in (None, Recomputation(2, slices=2)):
        engine = prepared(run)
        loss, gradients = our_gradients(engine, examples, recomputing)
        assert str(engine.paths) == "packed"
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert tiny.worst_error(gradients, expected) < 1e-4
    if kind == "qwen3_moe":
        by_expert = gradients[next(name for name in gradients if "experts.lora_A" in name)].view(64, -1)
        assert 0 < by_expert.any(1).sum() < 64  # so some got no token
    sweep.compare_export(kind, config["model"], run, tmp_path)
    exported, stored = (load_file(Path(m, "model.safetensors")) for m in (tmp_path / "original", config["model"]))
    assert {key: t.shape for key, t in exported.items()} == {key: t.shape for key, t in stored.items()}


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe", "granitemoe"])
def test_it_resumes_bit_for_bit_with_dropout_and_exports_in_fp8(tmp_path, kind):
    config, settings = config_of(kind, tmp_path), ["lora.dropout=0.1", "train.samples=1"]
    whole = qlora_kit.train(config, *settings, f"output_dir={tmp_path}/whole")
    assert losses(whole)[1] != losses(qlora_kit.train(config, f"output_dir={tmp_path}/plain"))[1]
    interrupted(config, 1, *settings)
    assert adapter_bytes(qlora_kit.train(config, *settings)) == adapter_bytes(whole)
    export = qlora_kit.export(whole, tmp_path / "fp8", "fp8")
    dtypes = {
        t.dtype for k, t in load_file(export.path / "model.safetensors").items() if k.endswith("2.up_proj.weight")
    }
    assert export.kl < 0.25 and dtypes == (set() if kind == "granitemoe" else {torch.float8_e4m3fn})


def test_fused_and_separate_experts_train_alike(tmp_path):
    config = config_of("qwen3_5_moe", tmp_path)
    fused = shutil.copytree(config["model"], tmp_path / "fused")
    sweep.stock_model(fused, "qwen3_5_moe").bfloat16().save_pretrained(fused, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(fused / "model.safetensors"))
    separate, run = qlora_kit.train(config), qlora_kit.train(config, f"model={fused}", f"output_dir={tmp_path}/other")
    assert losses(run) == losses(separate)
    one, other = (qlora_kit.export(r, tmp_path / f"fp8-{i}", "fp8").path for i, r in enumerate((run, separate)))
    assert (
        tiny.overall_error(
            *({k: t.float() for k, t in load_file(p / "model.safetensors").items()} for p in (one, other))
        )
        == 0
    )


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ([], {"q_a_proj": 4, "shared_experts.up_proj": 4, "0.mlp.up_proj": 4, "experts.base_layer": 2, "experts": 2}),
        (["lora.expert_r=3", "lora.rslora=true"], {"shared_experts.up_proj": 4, "experts.base_layer": 3}),
        (["lora.target_modules=experts"], {"q_a_proj": 0, "0.mlp.up_proj": 0, "experts.base_layer": 2, "experts": 2}),
        (["lora.target_modules=down_proj"], {"shared_experts.down_proj": 4, "experts.base_layer": 0, "experts": 2}),
        (["lora.target_modules=o_proj"], {"o_proj": 4, "experts": 0}),
    ],
)
def test_ranks_and_one_scale(tmp_path, settings, ranks):
    config = config_of("glm4_moe_lite", tmp_path)
    run = qlora_kit.train(config, *settings, "train.max_steps=1")
    stock, saved = sweep.stock_tuned("glm4_moe_lite", config["model"], run)[0], weights(run)
    for name, rank in ranks.items():
        found = {len(a) for key, a in saved.items() if key.endswith(f".{name}.lora_A.weight")}
        assert found == ({rank * (4 if name.startswith("experts") else 1)} if rank else set()), name
    scales = [module.scaling["default"] for module in stock.modules() if hasattr(module, "lora_A")]
    assert scales == pytest.approx([4 if "lora.rslora=true" in settings else 2] * len(scales))
    assert qlora_kit.inspect(config, *settings).setup.trainable == sum(t.numel() for t in saved.values())
    later = qlora_kit.train(config, f"lora.init_from={run.path}", f"output_dir={tmp_path}/later")
    assert weights(later).keys() == saved.keys()


def test_the_stored_size_is_the_planned_one(tmp_path, capsys):
    config = config_of("qwen3_moe", tmp_path)
    run = qlora_kit.train(config, "train.max_steps=1")
    quantized, plain = qlora_kit.inspect(config).setup.base.planned_bytes()
    printed = re.search(r"stored +([\d.]+) MiB.*\((\d+)% of them in NF4 at 4.13 bits", capsys.readouterr().err)
    assert float(printed[1]) == pytest.approx((quantized + plain) / 2**20, abs=0.06) and int(printed[2]) >= 97
    held = [p.untyped_storage().nbytes() for p in qlora_kit.load(run).model.parameters() if p.dim() == 3]
    assert len(held) == 8 and max(held) <= 4


def test_what_is_refused(tmp_path, config):
    with pytest.raises(UserError, match="no experts"):
        qlora_kit.train(config, "lora.expert_r=2")
    config = config_of("mixtral", tmp_path)
    rewrite(
        config["model"],
        lambda tensors: {key: t for key, t in tensors.items() if "1.block_sparse_moe.experts.2.w3" not in key},
    )
    with pytest.raises(UserError, match="lacks some of the experts"):
        qlora_kit.train(config)


def in_mxfp4(key, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    count, width, rows = tensor.shape
    blocks = torch.randint(256, (count, rows, width // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def in_block_fp8(size):
    def encode(key, tensor):
        *stack, rows, columns = tensor.shape
        scales = 0.002 + 0.002 * torch.rand(*stack, -(-rows // size), -(-columns // size))
        spread = scales.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :rows, :columns]
        codes = (tensor / spread).to(torch.float8_e4m3fn)
        return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread

    return encode


def in_int4(key, tensor):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scales = (tensor.unflatten(1, (-1, 64)).abs().amax(2) / 7).float()
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = 64
    parts = BaseCompressor.get_value_from_registry("pack-quantized").compress(
        {"weight": tensor.float(), "weight_scale": scales}, scheme
    )
    spread = scales.repeat_interleave(64, 1)
    return {key.replace("weight", part): value for part, value in parts.items()}, (tensor / spread).round() * spread


INT4 = {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "group_size": 64, "strategy": "group"}}
FORMATS = {  # a family, its config's entry, how to encode an expert's tensor, and whether experts decode together
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4, True),
    "block fp8": ("mixtral", {"quant_method": "fp8", "weight_block_size": [64, 64]}, in_block_fp8(64), True),
    "ragged fp8": ("mixtral", {"quant_method": "fp8", "weight_block_size": [128, 128]}, in_block_fp8(128), False),
    "fused fp8": ("qwen3_vl_moe", {"quant_method": "fp8", "weight_block_size": [64, 64]}, in_block_fp8(64), True),
    "int4": (
        "mixtral",
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": INT4}},
        in_int4,
        True,
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_experts_that_are_stored_quantized_stay_so(tmp_path, name):
    kind, settings, encode, are_joined = FORMATS[name]
    config = config_of(kind, tmp_path)
    twin, checkpoint = Path(config["model"]), shutil.copytree(config["model"], tmp_path / "checkpoint")
    dense, stored = load_file(twin / "model.safetensors"), {}
    for key, tensor in list(dense.items()):
        parts = {key: tensor}
        if ".experts." in key and not key.endswith("bias"):
            parts, dense[key] = encode(key, tensor)
        stored |= parts
    rewrite(checkpoint, lambda _: stored)
    rewrite(twin, lambda _: {key: tensor.clone() for key, tensor in dense.items()})
    described = json.loads((twin / "config.json").read_text()) | {"quantization_config": settings}
    (checkpoint / "config.json").write_text(json.dumps(described))

    run = qlora_kit.train(config, f"model={checkpoint}")
    assert sweep.compare_with_stock(kind, twin, run, 1e-4) == "packed"
    stacks = [s for m in qlora_kit.load(run).model.modules() for s in vars(m).get("stacks", {}).values()]
    on_disk = sum(t.nbytes for key, t in stored.items() if ".experts." in key and not key.endswith("bias"))
    assert sum(stack.nbytes for stack in stacks) == pytest.approx(on_disk, rel=0.002)
    assert (type(stacks[0]).__name__ == "JoinedStack") == are_joined
    assert qlora_kit.export(run, tmp_path / "merged").kl < 0.01
    rounded = (qlora_kit.train(config, f"model={m}", "quantization.type=nf4", restart=True) for m in (checkpoint, twin))
    assert losses(next(rounded)) == pytest.approx(losses(next(rounded)), rel=1e-4)
