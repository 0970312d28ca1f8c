"""All of the CUDA path that can be checked without a GPU. test_gpu.py has the rest."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from transformers import LlamaConfig

from qlora_kit.config import Quantization
from qlora_kit.hub import Repo
from qlora_kit.model import flex, graphs
from qlora_kit.model.base import Base
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.head import chunk_rows
from qlora_kit.model.paths import FusedPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.packing import Example, build_pack, padded
from qlora_kit.training import optimizer

import tiny
from test_kernels import dense_attention
from test_memory import LiveBytes
from test_paths import our_gradients, prepared

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on CPU")


def flex_inputs(seed, window, device="cpu"):
    pack = build_pack(tiny.forest(seed, count=3 + seed, longest=300))
    pack = padded(pack, flex.padded_rows(len(pack)), len(pack.rows))
    return pack, {
        name: torch.tensor(array, device=device) for name, array in flex.forest_arrays(pack, [window]).items()
    }


@needs_compiler
def test_compiled_kernels_are_right_and_compile_once_for_all_packs(family):
    loaded, scorer = prepared(family("qwen3")[1], compiled=True)
    assert scorer.fast.compiled, scorer.rejected
    stock = tiny.stock_tuned(*family("qwen3"))
    with torch.compiler.set_stance("fail_on_recompile"):  # and `fullgraph` has ruled out graph breaks
        for seed, thrift in enumerate([Thrift(), Thrift(1), Thrift(2, 2)]):
            examples = tiny.forest(seed, count=4 + 5 * seed, longest=90)
            tiny.stock_loss(stock, examples)
            assert tiny.worst_error(our_gradients(loaded, scorer, examples, thrift)[1], tiny.gradients(stock)) < 1e-4


def test_a_kernel_that_wont_build_leaves_the_uncompiled_path(family, monkeypatch):
    monkeypatch.setattr("qlora_kit.model.kernels._compile", lambda function: lambda *_: 1 / 0)
    scorer = prepared(family("llama")[1], compiled=True)[1]
    assert (scorer.fast.name, scorer.fast.compiled, scorer.rejected) == ("fused", False, ["compiled: division by zero"])


@needs_compiler
@pytest.mark.parametrize(("window", "cap"), [(None, None), (150, 1.5)])
@torch.no_grad()
def test_flex_attention_forward(window, cap):
    """The compiled CPU kernel follows the block tables, as the GPU's does."""
    for seed in range(3):
        pack, inputs = flex_inputs(seed, window)
        q, k, v = (torch.randn(len(pack), heads, 16) for heads in (4, 2, 2))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            got = flex.FlexForest(inputs)(q, k, v, 0.3, window, cap)
        assert tiny.error(got, dense_attention(pack, window, cap)(q, k, v)) < 1e-5


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch")
def test_flex_attention_traces_once_for_cuda(monkeypatch):
    counter = CompileCounter()
    compiled = torch.compile(flex.attend, fullgraph=True, dynamic=False, backend=counter)
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for seed in range(3):
            pack, inputs = flex_inputs(seed, 150, "cuda")
            q, k, v = (torch.empty(len(pack), heads, 64, device="cuda", dtype=torch.bfloat16) for heads in (4, 2, 2))
            assert flex.FlexForest(inputs)(q, k, v, 0.3, 150, 1.5).shape == q.shape
    assert counter.frame_count == 1


@pytest.mark.parametrize("thrift", [Thrift(), Thrift(2, 2)], ids=str)
def test_a_pass_never_reads_a_value_back(family, thrift):
    """Fake tensors have no values, so anything that would wait for the device raises."""
    loaded, scorer = prepared(family("qwen3")[1], "bfloat16")
    for module in loaded.model.modules():
        if hasattr(module, "quant_state"):  # older fake tensors don't mix with bitsandbytes' subclass
            module.weight = torch.nn.Parameter(module.weight.data, False)
            module.weight.quant_state = module.quant_state
    pack = build_pack(tiny.forest())
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert scorer.backward(pack, np.ones(len(pack.rows)), thrift, False).shape == pack.rows.shape


class FlexShapes(torch.autograd.Function):
    """Keeps and makes the tensors that FlexAttention does."""

    @staticmethod
    def forward(ctx, q, k, v, *_):
        ctx.save_for_backward(q, k, v, y := torch.empty_like(q))
        return y

    @staticmethod
    def backward(ctx, dy):
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None, None, None


@pytest.mark.parametrize(("rows", "thrift"), [(16384, Thrift()), (4096, Thrift(20)), (80_000, Thrift(32, 40))], ids=str)
def test_the_plan_covers_an_8b_models_tensors(tmp_path, monkeypatch, rows, thrift):
    """On the meta device, which has shapes and no data. There nothing is offloaded, and no weight is decompressed."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, **shape).save_pretrained(tmp_path)
    base = Base(Repo(str(tmp_path)), Quantization(), torch.device("cuda"))
    footprint = replace(Footprint.of(base, "fused", 16), weight=0)
    with torch.device("meta"):
        model = get_peft_model(base.skeleton.bfloat16(), LoraConfig(r=16, target_modules="all-linear")).base_model.model
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
    monkeypatch.setattr(FusedPath, "_attention", lambda *_: FlexShapes.apply)
    monkeypatch.setattr("qlora_kit.model.head.chunk_rows", lambda n, _, lean: chunk_rows(n, base.device, lean))
    path, pack = FusedPath(model), build_pack([Example(np.ones(rows + 1, np.int32), np.arange(rows + 1) > 0)])
    monkeypatch.setattr(path, "blocks", path.blocks[:4] if thrift.lean else path.blocks)  # all hold the same
    with LiveBytes() as counted:
        Scorer(path, path).backward(pack, np.ones(rows), thrift, False)
    offloaded = 3 * rows * footprint.hidden * thrift.lean
    assert 0.97 < footprint.bytes(rows, thrift) / (counted.peak - offloaded) < 1.3


def replay_by_running_again(self, inputs, compute):
    """Like a real graph, it sees only the tensors that it was recorded with."""
    output = torch.empty(len(inputs["rows"]))
    return graphs.Recording(inputs, output, lambda: output.copy_(compute(inputs)))


def with_graphs(family, monkeypatch, sees_the_forest):
    loaded, scorer = prepared(family("llama")[1])
    flat = optimizer.Optimizer([p for p in loaded.model.parameters() if p.requires_grad], "adamw", 0).gradient
    monkeypatch.setattr(graphs.Graphs, "_record", replay_by_running_again)
    if sees_the_forest:  # as FlexAttention does: through its inputs. Tiles are made from the recorded pack.

        def attention(self, pack, inputs):
            forest = type("Forest", (SimpleNamespace,), {"__len__": lambda _: len(inputs["ends"])})
            return lambda q, k, v, *_: dense_attention(forest(subtree_end=inputs["ends"].numpy()), None, None)(q, k, v)

        scorer.fast.uses_flex = True
        monkeypatch.setattr(FusedPath, "_attention", attention)
    packs, results = [build_pack(tiny.forest(seed, count=4)) for seed in range(4)], []
    for scorer.graphs in (None, graphs.Graphs(flat)):
        flat.zero_()
        if not scorer.graphs and sees_the_forest:
            packs = [padded(pack, 256, len(pack.rows)) for pack in packs]
        logprobs = [scorer.backward(pack, np.ones(len(pack.rows)), Thrift(), False) for pack in packs]
        results.append(torch.cat([*logprobs, flat]))
    assert tiny.error(*results) < 1e-5
    return scorer.graphs


def test_graphs_replay_other_packs_of_one_size(family, monkeypatch):
    assert [recording.is_checked for recording in with_graphs(family, monkeypatch, True).recordings.values()] == [True]


def test_a_graph_that_replays_wrongly_is_dropped_and_does_no_harm(family, monkeypatch):
    assert with_graphs(family, monkeypatch, False).largest == 0


def test_all_of_the_optimizers_state_is_paged_also_after_a_resume(monkeypatch):
    made = []

    def managed(self, p, dtype):
        assert p.numel() >= 1e5  # bitsandbytes pages nothing smaller
        made.append(torch.zeros(p.shape, dtype=dtype))
        made[-1].is_paged, made[-1].page_deviceid, self.is_paged = True, 0, True
        return made[-1]

    monkeypatch.setattr(optimizer._AdamW.__base__, "get_state_buffer", managed)
    monkeypatch.setattr(optimizer, "_spare_pages", [])
    adamw = optimizer.Optimizer([torch.nn.Parameter(torch.ones(3, 5))], "paged_adamw_32bit", 0)
    adamw.restore({name: torch.ones_like(tensor) for name, tensor in adamw.state().items()})
    assert all(adamw.state()[name].is_paged for name in ("state1", "state2"))
    assert [float(buffer.min()) for buffer in made] == [1, 1]
