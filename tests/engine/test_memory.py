"""However memory divides a step, the result is the same."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import qlora_kit
from qlora_kit import UserError
from qlora_kit.backend import backend_of
from qlora_kit.cli import main
from qlora_kit.config import Quantization
from qlora_kit.engine.anatomy import anatomy_of
from qlora_kit.engine.memory import recomputation
from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.memory.measuring import LiveBytes
from qlora_kit.engine.memory.planner import Planner
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.engine.packed import PackedPath
from qlora_kit.hub import find_repo
from qlora_kit.kernels.elementwise import Rotate
from qlora_kit.packing import Example, Size, build_pack, each_alone
from qlora_kit.weights.base import Base

import tiny
from driving import losses, our_gradients, prepared, squeezed, weights


@pytest.mark.parametrize("name", ["llama", "gemma2", "hybrid"])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_the_plan_doesnt_change_the_result(config, family, monkeypatch, name, dropout):
    config |= {"model": family(name)[0], "lora": {"init_from": family(name)[1], "dropout": dropout}}
    config["data"] |= {"system": "the river is blue", "eval": config["data"]["train"]}
    config["train"] |= {"batch_size": 11}
    ample = qlora_kit.train(config)
    expected, norms, seen = weights(ample), [line["grad_norm"] for line in ample.metrics], set()
    expected = {key: tensor.clone() for key, tensor in expected.items()}
    for capacities in ((70, 70, 70, 70), (0, 90, 200, 200), (0, 0, 0, 70)):
        with squeezed(monkeypatch, *capacities) as passes:
            run = qlora_kit.train(config, restart=True)
        seen |= {(bool(recomputing.layers), recomputing.is_lean) for _, recomputing in passes}
        assert len(passes) > 3
        assert [line["grad_norm"] for line in run.metrics] == pytest.approx(norms, rel=1e-5)
        assert tiny.overall_error(weights(run), expected) < 1e-4
    assert seen == {(False, False), (True, False), (True, True)}


def test_validation_obeys_the_limit(config, monkeypatch):
    scored, score = [], PackedPath.score
    monkeypatch.setattr(
        PackedPath, "score", lambda self, pack, recomputing: scored.append(len(pack)) or score(self, pack, recomputing)
    )
    with squeezed(monkeypatch, 60, 60, 60, 60):
        qlora_kit.train(config, f"data.eval={config['data']['train']}", "train.max_steps=1")
    assert 20 < max(scored) <= 60


def test_running_out_of_memory_in_mid_backward_redoes_the_step(config, monkeypatch, tmp_path, capsys):
    config["train"]["batch_size"] = 11
    expected, backward, failures = qlora_kit.train(config, f"output_dir={tmp_path}/b"), Rotate.backward, []

    def fails_when_large(ctx, dy):
        if len(dy) > 100:
            failures.append(len(dy))
            raise torch.OutOfMemoryError
        return backward(ctx, dy)

    monkeypatch.setattr(Rotate, "backward", staticmethod(fails_when_large))
    run = qlora_kit.train(config)
    assert losses(run) == pytest.approx(losses(expected), rel=1e-5)
    assert tiny.overall_error(weights(run), weights(expected)) < 1e-4
    err = capsys.readouterr().err
    assert failures and err.rindex("Out of memory") < err.rindex("step 2/2")


def test_an_example_that_cant_fit_is_refused_before_weights_load(config, monkeypatch):
    monkeypatch.setattr("qlora_kit.training.trainer.load_model", None)
    with squeezed(monkeypatch, 0, 0, 10, 20), pytest.raises(UserError, match=r"train.jsonl, row \d+.* up to 21 would"):
        qlora_kit.train(config)


def test_only_what_memory_demands_is_recomputed_and_a_long_prefix_costs_little(family):
    footprint = qlora_kit.load(family("llama")[0]).engine.paths.fast.footprint()
    footprint = replace(footprint, layers=footprint.layers * 15)
    plan = Planner(footprint, footprint.bytes(Size.of_one(540), Recomputation()), np.inf)
    assert plan.recomputation(Size.of_one(540)) == Recomputation()
    assert (
        footprint.bytes(Size.of_one(900), Recomputation(plan.recomputation(Size.of_one(900)).layers - 1))
        > plan.room
        >= footprint.bytes(Size.of_one(900), plan.recomputation(Size.of_one(900)))
    )
    examples = [Example(np.array([7] * 500 + [100 + n] * 21, np.int32), np.arange(521) > 515) for n in range(64)]
    assert (
        sum(len(pack) for _, pack in plan.packs(each_alone(examples))) <= 2 * 500 + 64 * 20
    )  # 32 packs of two would be 17,280


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "phi3", "gpt2", "moe", "hybrid"])
@pytest.mark.parametrize(
    "recomputing", [Recomputation(), Recomputation(5), Recomputation(8), Recomputation(8, 3)], ids=str
)
def test_footprint_against_counted_tensors(tmp_path, name, recomputing):
    layers = {"layer_types": 4 * tiny.FAMILIES[name][1]["layer_types"]} if name in ("gemma3", "hybrid") else {}
    model = tiny.make_model(
        tmp_path / "m", name, num_hidden_layers=8, hidden_size=128, intermediate_size=384, head_dim=32, **layers
    )
    engine = prepared(tiny.random_adapter(model, tmp_path / "a"))
    pack = build_pack([Example(np.arange(600, dtype=np.int32) % 300, np.arange(600) > 0)])
    assert engine.planner
    with LiveBytes() as counted:
        our_gradients(engine, pack.examples, recomputing)
    planned = engine.paths.fast.footprint().bytes(pack.size, recomputing)
    most = 1.15 if name in ("moe", "hybrid") else 1.1  # routing and unlike layers are taken at their worst
    assert 0.97 < planned / counted.peak < (1.45 if recomputing.layers == 8 else most)


def test_plan_needs_neither_weights_nor_the_device(config_file, config, tmp_path, capsys):
    folder = tmp_path / "llama-70b"  # the name misleads; the config is Llama 3.1 8B's shape
    tiny.make_tokenizer().save_pretrained(folder)
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    (folder / "config.json").write_text(
        json.dumps(shape | {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256})
    )

    def plan(*words):
        settings = [f"model={folder}", "lora.r=16", "quantization.compute_dtype=auto", *words]
        assert main(["plan", config_file, "--json", "--device", "cuda", *settings]) == 0
        return json.loads(capsys.readouterr().out)

    report = plan("train.memory_limit=24GB")
    quantized, plain, adapters = list(report["parts"].values())[:3]
    assert quantized == pytest.approx(6_979_321_856 * 4.127 / 8, rel=1e-4)
    assert (plain, adapters) == (2 * (2 * 128256 * 4096 + 65 * 4096), 8 * 41_943_040)
    assert report["fits"] and report["peak_bytes"] == sum(report["parts"].values()) < 24e9
    assert not plan("train.memory_limit=5GiB")["fits"]
    sharded = plan("train.memory_limit=24GB", "train.shard_base=true", "--processes=2")
    assert sharded["parts"]["quantized weights"] == pytest.approx(quantized / 2, rel=0.04)


def test_on_a_gpu_the_plan_counts_the_keys_that_a_shared_prefix_gathers(family):
    base = Base(find_repo(family("llama")[0]), Quantization(), backend_of("cuda"))
    footprint = Footprint.of_packed_path(base, anatomy_of(base))
    examples = [Example(np.array([7] * 900 + [100 + n, 5], np.int32), np.arange(902) > 900) for n in range(200)]
    plan = Planner(footprint, 4 * footprint.bytes(Size.of_one(1100), Recomputation()), np.inf)
    sizes = [pack.size for _, pack in plan.packs(each_alone(examples))]
    assert 1 < len(sizes) < 20  # by its 1,100 rows alone, one pack would fit
    assert all(footprint.bytes(size, plan.recomputation(size)) <= plan.room for size in sizes)


def test_layer_inputs_come_back_whole_from_the_host(monkeypatch):
    monkeypatch.setattr(recomputation, "PIECE", 4)
    x = torch.randn(3, 5, requires_grad=True)
    with recomputation._kept_on_host():
        y = x.T.square().sum()
    assert torch.equal(torch.autograd.grad(y, x)[0], 2 * x)
