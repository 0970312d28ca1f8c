"""AWQ, GPTQ and ModelOpt, packed here bit by bit from their stated layouts; and GGUF, decoded by the `gguf` package."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qlora_kit
from qlora_kit import UserError

import tiny
from compressed import check_gradients
from llama_cpp import TEXT, llama, needs_llama_cpp

GROUP = 32


def words(codes, bits):
    """Along the last axis, from the lowest bit of each int32 up."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, "little")).view(np.int32))


def integers(rows, columns, bits, groups):
    """Codes as [in, out]; zero points and scales as [groups, out]. Scales are powers of two, so float16 is exact."""
    codes, zeros = torch.randint(2**bits, (columns, rows)), torch.randint(1, 2**bits, (columns // GROUP, rows))
    scales = 2.0 ** -(bits + torch.randint(2, 4, zeros.shape))
    return codes, zeros, scales.half(), ((codes - zeros[groups]) * scales[groups]).T


def in_awq(rows, columns, _):
    codes, zeros, scales, dense = integers(rows, columns, 4, torch.arange(columns) // GROUP)
    order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4), "scales": scales}, dense


def in_gptq(bits, less):
    def encode(rows, columns, _):
        groups = torch.randperm(columns) // GROUP
        codes, zeros, scales, dense = integers(rows, columns, bits, groups)
        own = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - less, bits), "scales": scales}
        return own | {"g_idx": groups.int(), "bias": torch.zeros(rows)}, dense

    return encode


def in_modelopt(rows, columns, layer):
    if "attn" in layer:
        weight = (50 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        return {
            "weight": weight,
            "weight_scale": torch.tensor(0.003),
            "input_scale": torch.ones(()),
        }, weight.float() * 0.003
    codes, scales = torch.randint(16, (rows, columns)), torch.randint(1, 9, (rows, columns // 16)).float()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    own = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales.to(torch.float8_e4m3fn)}
    return own | {"weight_scale_2": torch.tensor(2.0**-7)}, values * scales.repeat_interleave(16, 1) / 2**7


GPTQ = {"quant_method": "gptq", "group_size": GROUP, "desc_act": True}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}},
}
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, in_awq),
    "gptq": (GPTQ | {"bits": 4}, in_gptq(4, 1)),
    "gptq in 3 bits": (GPTQ | {"bits": 3}, in_gptq(3, 1)),
    "gptq v2 in 8 bits": (GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, in_gptq(8, 0)),
    "modelopt": (None, in_modelopt),
}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_and_gradients_are_the_dense_twins(family, config, tmp_path, name):
    settings, encode = FORMATS[name]
    checkpoint, twin = (shutil.copytree(family("llama")[0], tmp_path / folder) for folder in ("checkpoint", "twin"))
    stored, dense = load_file(twin / "model.safetensors"), {}
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        parts, dense[key] = encode(*stored.pop(key).shape, key)
        stored |= {key.replace("weight", part): tensor for part, tensor in parts.items()}
    for folder, tensors in ((twin, load_file(twin / "model.safetensors") | dense), (checkpoint, stored)):
        save_file({key: t.clone().contiguous() for key, t in tensors.items()}, folder / "model.safetensors")
    if settings:
        described = json.loads((twin / "config.json").read_text()) | {"quantization_config": settings}
        (checkpoint / "config.json").write_text(json.dumps(described))
    else:
        (checkpoint / "hf_quant_config.json").write_text(json.dumps({"quantization": MIXED}))

    reader = qlora_kit.load(checkpoint).base.reader
    assert all(torch.equal(reader.dense(key).float(), weight) for key, weight in dense.items())
    sizes = check_gradients(checkpoint, twin, tmp_path)
    assert sizes["none"][0] < 0.4 * (sizes["dequantize"][1] - sizes["none"][1])
    run = qlora_kit.train(config, f"model={checkpoint}", "train.max_steps=1")
    assert qlora_kit.export(run, tmp_path / "merged").kl < 0.01


@pytest.fixture(scope="module")
def in_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    model = tiny.make_model(folder / "model", hidden_size=256, intermediate_size=288, initializer_range=0.05)
    adapter = tiny.random_adapter(model, folder / "adapter")
    return model, qlora_kit.export(adapter, folder / "full.gguf", "gguf", gguf_type="BF16", check=False).path


@needs_llama_cpp
def test_a_gguf_file_trains_as_stored(in_gguf, config, tmp_path):
    from transformers import AutoModelForCausalLM, GgufConfig

    path, twin = tmp_path / "model.gguf", shutil.copytree(in_gguf[0], tmp_path / "twin")
    llama("llama-quantize", in_gguf[1], path, "Q4_K_M")
    assert {"Q4_K", "Q6_K", "Q5_0"} <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32, quantization_config=GgufConfig(dequantize=True)
    )
    save_file({key: tensor.contiguous() for key, tensor in stock.state_dict().items()}, twin / "model.safetensors")
    sizes = check_gradients(path, twin, tmp_path)
    assert sizes["none"][0] < 0.2 * (sizes["dequantize"][1] - sizes["none"][1])
    run = qlora_kit.train(config, f"model={path}", "train.max_steps=2")
    assert qlora_kit.export(run, tmp_path / "merged").kl < 0.01
    assert qlora_kit.load(path).chat.tokenizer(TEXT).input_ids == tiny.make_tokenizer()(TEXT).input_ids
    assert qlora_kit.eval(path, config["data"]["train"], limit=2).results["train"]["loss"] > 0


def test_a_gguf_file_that_would_be_misread_is_refused(in_gguf, tmp_path):
    whole = in_gguf[1].read_bytes()
    changes = {
        "damaged": whole[: len(whole) // 2],
        "can't follow": whole.replace(b"llama.rope.dimension_count", b"llama.rope.dimension_other"),
        "doesn't use": whole.replace(b"blk.1.ffn_norm", b"blk.1.ffn_mron"),
        "splitting text": whole.replace(b"gpt-2", b"gpt-9"),
    }
    for index, (message, content) in enumerate(changes.items()):
        (tmp_path / f"{index}.gguf").write_bytes(content)
        with pytest.raises(UserError, match=message):
            qlora_kit.load(tmp_path / f"{index}.gguf")
