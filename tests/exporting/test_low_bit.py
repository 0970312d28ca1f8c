"""Exports below 8 bits, read back by their formats' own libraries."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import qlora_kit
from qlora_kit import UserError
from qlora_kit.calibration import sample
from qlora_kit.calibration.grids import Levels, best_ranges
from qlora_kit.exporting.gguf_blocks import BLOCKS, WITH_RANGES, encode, scales_and_offsets, with_codes, with_ranges

import families
import sweep
import tiny
from llama_cpp import needs_llama_cpp

SECRET = "zanzibar"


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(sample, "FEWEST_WANTED", 2500)


def trained(model, folder):
    rows = [row | {"prompt": f"{SECRET} {row['prompt']}"} for row in tiny.pairs(200)]
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # so the export must find a relative path from elsewhere
        config = sweep.config_for(model, folder) | {"data": {"train": "rows.jsonl", "eval": 0.1}}
        return qlora_kit.train(config).path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("low")
    shape = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    return trained(tiny.make_model(folder / "model", **shape), folder)


@pytest.mark.parametrize("kind", BLOCKS)
def test_codes_go_where_the_gguf_package_reads_them(kind):
    random, (weights, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(0, 56, (3, 2 * size), np.uint8)  # as float16, small and finite
    levels = np.array(BLOCKS[kind].levels)
    codes = random.integers(0, len(levels), (3, 2 * weights), np.uint8)
    scales, offsets = scales_and_offsets(kind, data, codes.shape)
    decoded = gguf.dequantize(with_codes(kind, data, codes), kind)
    np.testing.assert_allclose(decoded, scales * levels[codes] + offsets, atol=1e-4 * np.abs(decoded).max())
    assert (scales != 0).mean() > 0.8


@pytest.mark.parametrize("kind", WITH_RANGES)
def test_ranges_favour_the_columns_that_count(kind):
    torch.manual_seed(0)
    weight, size = torch.randn(16, 512), gguf.GGML_QUANT_SIZES[kind][1]
    weight[0, :256], weight[1, :32], weight[2, :32] = 0, 0.5, weight[2, :32].abs()
    levels, importance = Levels(torch.tensor(BLOCKS[kind].levels), weight.device), torch.randn(512).mul(1.5).exp()

    def errors(importance):
        ranges = (part.numpy() for part in best_ranges(weight, importance, 32, levels))
        data = with_ranges(np.zeros((16, 2 * size), np.uint8), *ranges)
        scales, offsets = map(torch.from_numpy, scales_and_offsets(kind, data, weight.shape))
        codes = levels.codes(levels.cells(weight - offsets, scales)).numpy()
        return (torch.from_numpy(gguf.dequantize(with_codes(kind, data, codes), kind)) - weight).square()

    blocks, even = weight.view(-1, 32), errors(torch.ones(512))
    from_end_to_end = ((blocks.amax(1) - blocks.amin(1)) / levels.highest).square().mean() / 12
    assert even.mean() < 0.9 * from_end_to_end and even[0, :256].max() == 0 and even[1, :32].max() < 1e-3
    assert (errors(importance) * importance).sum() < 0.85 * (even * importance).sum()


def test_plain_q6_k():
    weight, kind = np.random.default_rng(0).normal(size=(4, 512)).astype(np.float32), gguf.GGMLQuantizationType.Q6_K
    weight[0, :256] = 0
    assert np.linalg.norm(gguf.dequantize(encode(weight, kind), kind) - weight) < 0.021 * np.linalg.norm(weight)


@pytest.mark.parametrize(
    ("format", "kind"),
    [("int4", ""), ("nvfp4", ""), ("gguf", "Q4_0"), pytest.param("gguf", "Q4_K_M", marks=needs_llama_cpp)],
)
def test_calibration_at_least_halves_the_kl(run, tmp_path, capsys, format, kind):
    options = {"gguf_type": kind} if kind else {}
    export = qlora_kit.export(run, tmp_path / "ours", format, **options)
    assert "20 held-out rows" in str(export) and "plainly, which" not in capsys.readouterr().err
    plain = qlora_kit.export(
        shutil.copytree(run / "adapter", tmp_path / "alone"), tmp_path / "plain", format, **options
    )
    assert "Rounding plainly" in capsys.readouterr().err and "held-out" not in str(plain)
    assert export.bytes == plain.bytes
    assert not [path for path in export.path.iterdir() if SECRET.encode() in path.read_bytes()]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "ours", "plain"]

    unseen = tiny.write_jsonl(tmp_path / "unseen.jsonl", tiny.pairs(30, 5))
    ours, theirs = (qlora_kit.compare(run, each, unseen, dtype="float32").kl for each in (export, plain))
    assert ours < 0.5 * theirs
    if format != "gguf":
        mode = CompressedTensorsConfig(dequantize=True)
        stock = AutoModelForCausalLM.from_pretrained(export.path, quantization_config=mode).float()
        scores = qlora_kit.load(export, dtype="float32").engine.score(examples := tiny.forest())
        loss = -np.concatenate([logprobs for logprobs, _ in scores]).mean()
        assert loss == pytest.approx(tiny.stock_loss(stock, examples, backward=False), rel=1e-3)
        (scheme,) = json.loads((export.path / "config.json").read_text())["quantization_config"][
            "config_groups"
        ].values()
        assert (scheme["weights"]["group_size"], scheme["input_activations"]) == (128 if format == "int4" else 16, None)
    if format == "nvfp4":
        tensors = load_file(export.path / "model.safetensors")
        assert len({tensors[f"model.layers.0.self_attn.{n}_proj.weight_global_scale"].item() for n in "qkv"}) == 1


@pytest.mark.parametrize(("format", "kind"), [("gguf", "Q4_0"), ("int4", "Q8_0")])
def test_experts_and_reordered_heads(tmp_path, format, kind):
    tokenizer = tiny.make_tokenizer()
    run = trained(families.make_model(tmp_path / "model", "qwen3_5_moe", tokenizer), tmp_path)
    alone, unseen = shutil.copytree(run / "adapter", tmp_path / "alone"), tmp_path / "rows.jsonl"
    ours = qlora_kit.export(alone, tmp_path / "ours", format, gguf_type=kind, data=unseen)
    plain = qlora_kit.export(alone, tmp_path / "plain", format, gguf_type=kind, check=False)
    assert ours.kl < 0.7 * qlora_kit.compare(run, plain, unseen, limit=40).kl
    if format == "int4":
        packed = load_file(ours.path / "model.safetensors")
        assert (
            next(t for key, t in packed.items() if key.endswith("experts.3.up_proj.weight_packed")).dtype == torch.int32
        )


def test_data_that_would_not_be_used_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="below 8 bits"):
        qlora_kit.export(run, tmp_path / "out", "fp8", data=run.parent / "rows.jsonl")
