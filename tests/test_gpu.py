"""`pytest -m gpu` needs a GPU and no network. `pytest -m paging` also takes CUDA managed memory."""

from pathlib import Path

import pytest
import torch

import qlora_kit
from qlora_kit.config import Quantization
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels import varlen
from qlora_kit.kernels.attention import ForestAttention
from qlora_kit.kernels.weighing import Weighing
from qlora_kit.packing import build_pack
from qlora_kit.training import optimizer
from qlora_kit.weights.rounding import quantize

import sweep
import tiny
from driving import interrupted, losses, our_gradients, prepared, with_graphs
from formulas import dense_attention

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_kernel_is_dropped(capsys):
    yield
    assert "Going on without" not in capsys.readouterr().err


@gpu
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "moe"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_against_stock(family, name, compiled):
    examples, stock = tiny.forest(longest=200), tiny.stock_tuned(*family(name), device="cuda")
    tiny.stock_loss(stock, examples)
    expected, engine = tiny.gradients(stock), prepared(family(name)[1], compiled=compiled)
    assert str(engine.paths) == ("compiled packed" if compiled else "packed")
    for recomputing in (Recomputation(), Recomputation(2, slices=3)):
        assert tiny.worst_error(our_gradients(engine, examples, recomputing)[1], expected) < 1e-3


@gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-3)])
@pytest.mark.parametrize("width", [64, 256, 512])
@pytest.mark.parametrize(("window", "cap"), [(None, None), (150, None), (150, 1.5)])
def test_attention_forward_and_backward(dtype, tolerance, width, window, cap):
    for seed in range(3):
        pack = build_pack(tiny.forest(seed, count=3 + seed, longest=300))
        inputs = {
            name: torch.tensor(array, device="cuda") for name, array in varlen.run_arrays(pack, pack.size).items()
        }
        qkv = [torch.randn(len(pack), heads, width, device="cuda", dtype=dtype).requires_grad_() for heads in (4, 2, 2)]
        attend = ForestAttention(pack, inputs)
        outputs = (
            attend(*qkv, Weighing(0.3, window, cap)),
            dense_attention(pack, window, cap)(*(x.float() for x in qkv)),
        )
        got, expected = (torch.cat([y.detach(), *torch.autograd.grad(y.square().sum(), qkv)], 1) for y in outputs)
        assert tiny.error(got, expected) < tolerance


@gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_graphs_replay_and_nothing_waits_for_the_device(family, compiled):
    engine = prepared(family("llama")[1], "auto", compiled=compiled)
    results = []
    for run in with_graphs(engine, [tiny.forest(seed, count=4) for seed in range(8)]):
        torch.cuda.set_sync_debug_mode("error")
        try:
            results.append(run())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert engine.graphs
    assert tiny.error(*results) < 0.02


@gpu
@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("compile_from", [0, float("inf")])
def test_a_run_in_16_bits_follows_float32(config, monkeypatch, dtype, compile_from):
    config["train"]["optimizer"] = "adamw"
    expected = losses(qlora_kit.train(config))
    monkeypatch.setattr("qlora_kit.engine.memory.budget.COMPILE_FROM", compile_from)
    assert losses(qlora_kit.train(config, f"quantization.compute_dtype={dtype}", restart=True)) == pytest.approx(
        expected, rel=0.01
    )


@gpu
def test_real_out_of_memory_is_absorbed(config, tmp_path, capsys):
    config["model"] = tiny.make_model(tmp_path / "model", intermediate_size=8192, num_hidden_layers=8)
    config["data"]["train"] = tiny.pairs(512)
    config["train"] = {"batch_size": 256, "optimizer": "adamw", "samples": 0, "memory_limit": "12GiB"}
    expected = losses(qlora_kit.train(config))
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert losses(qlora_kit.train(config, restart=True)) == pytest.approx(expected, rel=1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in capsys.readouterr().err


@pytest.mark.paging
@pytest.mark.parametrize("kind", ["paged_adamw_32bit", "paged_adamw_8bit"])
def test_paged_state_and_resume(config, tmp_path, kind):
    state = optimizer.Optimizer({"a": torch.nn.Parameter(torch.ones(3, 5, device="cuda"))}, kind, 0).state()
    assert state["state1"].is_paged and state["state2"].is_paged
    expected = losses(qlora_kit.train(config, "train.optimizer=adamw", f"output_dir={tmp_path}/plain"))
    interrupted(config, 3, f"train.optimizer={kind}")
    assert losses(qlora_kit.train(config, f"train.optimizer={kind}")) == pytest.approx(expected, rel=0.01)


@gpu
@pytest.mark.parametrize(
    "setting", ["train.objective=dpo", "train.objective=kto", "train.objective=orpo", "lora.dora=true"]
)
def test_preferences_and_dora_in_16_bits_follow_float32(config, setting):
    config["data"]["train"], config["train"]["optimizer"] = tiny.preferences(22), "adamw"
    config["train"]["learning_rate"] = 1e-3
    expected = losses(qlora_kit.train(config, setting))
    got = losses(qlora_kit.train(config, setting, "quantization.compute_dtype=bfloat16", restart=True))
    assert got == pytest.approx(expected, rel=0.03)


@gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "moe", "hybrid"])
def test_generation(family, name):
    engine = qlora_kit.load(family(name)[1], quantization="nf4", dtype="float32").engine
    sweep.compare_answers(engine, tiny.stock_tuned(*family(name), device="cuda"))
    prompts, options = tiny.sentences(40), {"max_new_tokens": 2, "quantization": "nf4"}
    wide, narrow = (
        qlora_kit.predict(family(name)[1], prompts, dtype=dtype, **options) for dtype in ("float32", "float16")
    )
    assert sum(one == other for one, other in zip(wide, narrow, strict=True)) >= 34


@gpu
def test_calibration_lowers_the_divergence(config):
    config["data"]["train"] = tiny.write_jsonl(Path(config["data"]["train"]), tiny.pairs(400))
    run = qlora_kit.train(config, "quantization.rounding=calibrated", "train.optimizer=adamw", "train.max_steps=1")
    model, data, options = config["model"], config["data"]["train"], {"dtype": "float32", "limit": 40}
    calibrated = qlora_kit.compare(model, run.path / "calibrated-base", data, **options).kl
    assert calibrated < 0.7 * qlora_kit.compare(model, model, data, quantization="nf4", **options).kl


@gpu
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_export_rounds_on_the_cpu_as_training_did(kind):
    torch.manual_seed(0)
    weight, settings = (0.02 * torch.randn(1024, 2048)).bfloat16(), Quantization(type=kind)
    trained, exported = (quantize(weight.to(device), settings).dense().cpu().float() for device in ("cuda", "cpu"))
    assert (trained - exported).norm() < 0.05 * (trained - weight).norm()
