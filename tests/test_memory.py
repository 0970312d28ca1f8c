"""However memory divides a step, the result is the same."""

import json
import subprocess
import sys
from contextlib import contextmanager
from weakref import finalize

import numpy as np
import pytest
import torch
from bitsandbytes.functional import has_avx512bf16
from torch.utils._python_dispatch import TorchDispatchMode

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.config import Quantization
from qlora_kit.hub import find_repo
from qlora_kit.model import KERNEL_BYTES, KERNELS_KEPT, container, device
from qlora_kit.model.base import Base
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.kernels import Rotate
from qlora_kit.model.plan import Plan
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.packing import Example, Size, build_pack
from qlora_kit.training.memory import Memory

import tiny
from test_paths import prepared
from test_training import losses, weights


class LiveBytes(TorchDispatchMode):
    """The peak of all the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {
            t.untyped_storage()._cdata for t in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)
        }
        for storage in (t.untyped_storage() for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t)):
            if storage._cdata not in given | self.live.keys():
                self.live[storage._cdata] = storage.nbytes()
                finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@contextmanager
def squeezed(monkeypatch, *capacities):
    """A plan that holds so many rows with 0, 1 and 2 layers recomputed, and lean. Gives the passes that were made."""
    plan, passes, attempt = Memory.plan, [], Plan.attempt

    def small(self, *args):
        result = plan(self, *args)
        result.capacities, result.set_budget = np.array(capacities), lambda budget: None
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Memory, "plan", small)
        patch.setattr("qlora_kit.model.plan.SLICE", {"cpu": 16})
        patch.setattr(
            Plan, "attempt", lambda s, pack, f: passes.append((len(pack), s.thrift(pack.size))) or attempt(s, pack, f)
        )
        yield passes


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
        seen |= {(bool(thrift.layers), thrift.lean) for _, thrift in passes}
        assert len(passes) > 3
        assert [line["grad_norm"] for line in run.metrics] == pytest.approx(norms, rel=1e-5)
        assert tiny.overall_error(weights(run), expected) < 1e-4
    assert seen == {(False, False), (True, False), (True, True)}


def test_validation_obeys_the_limit(config, monkeypatch):
    scored, score = [], Scorer.score
    monkeypatch.setattr(
        Scorer, "score", lambda self, pack, thrift: scored.append(len(pack)) or score(self, pack, thrift)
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
    footprint = Footprint.of(qlora_kit.load(family("llama")[0]).base, "fused", 4)
    footprint = Footprint(**vars(footprint) | {"layers": 30})
    plan = Plan(footprint, footprint.bytes(Size.of_one(540), Thrift()), np.inf)
    assert plan.thrift(Size.of_one(540)) == Thrift()
    assert (
        footprint.bytes(Size.of_one(900), Thrift(plan.thrift(Size.of_one(900)).layers - 1))
        > plan.budget
        >= footprint.bytes(Size.of_one(900), plan.thrift(Size.of_one(900)))
    )
    examples = [Example(np.array([7] * 500 + [100 + n] * 21, np.int32), np.arange(521) > 515) for n in range(64)]
    assert sum(len(pack) for _, pack in plan.packs(examples)) <= 2 * 500 + 64 * 20  # 32 packs of two would be 17,280


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "phi3"])
@pytest.mark.parametrize("thrift", [Thrift(), Thrift(5), Thrift(8), Thrift(8, 3)], ids=str)
def test_footprint_against_counted_tensors(tmp_path, name, thrift):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 4} if name == "gemma3" else {}
    model = tiny.make_model(
        tmp_path / "m", name, num_hidden_layers=8, hidden_size=128, intermediate_size=384, head_dim=32, **layers
    )
    loaded, scorer = prepared(tiny.random_adapter(model, tmp_path / "a"))
    pack = build_pack([Example(np.arange(600, dtype=np.int32) % 300, np.arange(600) > 0)])
    with LiveBytes() as counted:
        scorer.backward(pack, np.ones(599), thrift, False)
    planned = Footprint.of(loaded.base, scorer.fast.name, 4).bytes(pack.size, thrift)
    assert 0.97 < planned / counted.peak < (1.4 if thrift.layers == 8 else 1.1 if scorer.fast.name == "fused" else 1.25)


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


@pytest.mark.skipif(not has_avx512bf16(), reason="only a CPU with bfloat16 compiles a kernel for each shape")
def test_ever_new_shapes_take_no_more_memory_than_planned():
    program = """
import torch
from qlora_kit.model.device import release_memory, used_memory

for rows in range(200, 1200):
    torch.ones(rows, 64).bfloat16() @ torch.ones(64, 64).bfloat16()
    if rows in (200, 1199):
        release_memory()
        print(used_memory(torch.device("cpu")))
"""
    first, last = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert last - first < 1.5 * KERNELS_KEPT * KERNEL_BYTES


@pytest.mark.parametrize(
    "files",
    [
        {  # a job inside a group that has the limit
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700\n",
        },
        {  # version 1, where the container sees its own group as the root
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000\n",
        },
    ],
)
def test_a_containers_limit_is_what_is_free(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "ROOT", tmp_path)
    assert device.free_memory(torch.device("cpu")) == 5000


def test_on_a_gpu_the_plan_counts_the_keys_that_a_shared_prefix_gathers(family):
    footprint = Footprint.of(Base(find_repo(family("llama")[0]), Quantization(), torch.device("cuda")), "fused", 4)
    examples = [Example(np.array([7] * 900 + [100 + n, 5], np.int32), np.arange(902) > 900) for n in range(200)]
    plan = Plan(footprint, 4 * footprint.bytes(Size.of_one(1100), Thrift()), np.inf)
    sizes = [pack.size for _, pack in plan.packs(examples)]
    assert 1 < len(sizes) < 20  # by its 1,100 rows alone, one pack would fit
    assert all(footprint.bytes(size, plan.thrift(size)) <= plan.budget for size in sizes)
