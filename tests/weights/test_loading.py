import shutil
import subprocess
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import modeling_utils

import qlora_kit
from qlora_kit import UserError
from qlora_kit.backend import backend_of
from qlora_kit.config import Quantization
from qlora_kit.hub import find_repo
from qlora_kit.weights.base import Base
from qlora_kit.weights.loading import load_model
from qlora_kit.weights.quantized import dense_weight, stored_size

import tiny

LAYER = "model.layers.1.mlp.up_proj"


def load(folder, **settings):
    base = Base(find_repo(str(folder)), Quantization(compute_dtype="float32", **settings), backend_of("cpu"))
    return base, load_model(base)


@pytest.mark.parametrize(("kind", "block", "double"), [("nf4", 64, True), ("fp4", 128, False), ("nf4", 4096, True)])
def test_weights_are_in_bitsandbytes_format(family, kind, block, double):
    base, model = load(family("llama")[0], type=kind, block_size=block, double_quant=double)
    original = load_file(f"{base.repo.name}/model.safetensors")[f"{LAYER}.weight"].float()
    packed, state = quantize_4bit(original, blocksize=block, compress_statistics=double, quant_type=kind)
    assert torch.equal(model.get_submodule(LAYER).weight.data, packed)
    assert torch.equal(dense_weight(model.get_submodule(LAYER), torch.float32), dequantize_4bit(packed, state))
    assert stored_size(model) == pytest.approx(base.planned_bytes(), rel=0.003)


def test_a_checkpoint_saved_in_4_bits_trains_the_same(config, tmp_path):
    tiny.stock_model(config["model"]).save_pretrained(tmp_path / "4bit")
    tiny.make_tokenizer().save_pretrained(tmp_path / "4bit")
    expected = [line["loss"] for line in qlora_kit.train(config).metrics]
    run = qlora_kit.train(config, f"model={tmp_path / '4bit'}", f"output_dir={tmp_path / 'other'}")
    assert [line["loss"] for line in run.metrics] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(1)}), "doesn't use.*weight_scale"),
        (lambda t: t.pop(f"{LAYER}.weight"), "lacks.*up_proj"),
        (lambda t: t.update({f"{LAYER}.weight": torch.ones(4, 64)}), "shape"),
        (lambda t: t.update({"model.norm.weight": torch.ones(4)}), "shapes"),
        (lambda t: t.update({f"{LAYER}.weight": t[f"{LAYER}.weight"].to(torch.float8_e4m3fn)}), "no scales"),
    ],
)
def test_tensors_that_dont_match_the_model_are_an_error(family, tmp_path, change, message):
    folder = shutil.copytree(family("llama")[0], tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(folder)


def test_transformers_neither_reserves_the_dense_size_nor_fetches_kernels(family, monkeypatch):
    asked, kernels = [], []

    def warm_up(model, device_map, quantizer):
        asked.append(sum(modeling_utils.get_total_byte_count(model, device_map, quantizer).values()))

    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", warm_up)
    monkeypatch.setattr(modeling_utils.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: kernels.append(use))
    model = load(family("llama")[0])[1]
    assert (asked, kernels) == ([0], [False])
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_and_merging_never_hold_the_whole_model(tmp_path):
    model = tiny.make_model(tmp_path / "model", hidden_size=512, intermediate_size=2048, num_hidden_layers=40)
    script = f"""
import re, qlora_kit.exporting.exporter, qlora_kit.weights.shards as shards
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
shards.SHARD_BYTES, start = 2**24, peak()
qlora_kit.export({tiny.random_adapter(model, tmp_path / "adapter")!r}, {str(tmp_path / "out")!r}, check=False)
qlora_kit.load({model!r}, quantization="nf4", dtype="bfloat16")
print(peak() - start)
"""
    growth = int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)
    assert growth < 0.7 * (tmp_path / "model/model.safetensors").stat().st_size
