"""The values of the CUDA path, as far as a CPU can compute them. test_rehearsal.py and test_gpu.py have the rest."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import qlora_kit
from qlora_kit.model import attention, compiling, device, graphs, kernels, recompute, varlen
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Example, Size, build_pack, padded
from qlora_kit.training import optimizer

import tiny
import varlen_on_cpu
from conftest import wants_gpu
from test_kernels import dense_attention
from test_paths import our_gradients, prepared

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on CPU")


@pytest.fixture
def offer(monkeypatch, capsys):
    """offer(kernels) makes the CPU have those fused attention kernels."""
    varlen_on_cpu.register()
    attention.choose_kernel.cache_clear()
    yield lambda *kernels: monkeypatch.setattr(attention, "fused_kernels", lambda heads: list(kernels))
    attention.choose_kernel.cache_clear()
    assert "Going on without" not in capsys.readouterr().err  # or the tiles would have passed the test in their place


@needs_compiler
def test_compiled_kernels_are_right_and_compile_once_for_all_packs(family, capsys):
    loaded, scorer = prepared(family("qwen3")[1], compiled=True)
    stock = tiny.stock_tuned(*family("qwen3"))
    with torch.compiler.set_stance("fail_on_recompile"):  # and `fullgraph` has ruled out graph breaks
        for seed, thrift in enumerate([Thrift(), Thrift(1), Thrift(2, 2)]):
            examples = tiny.forest(seed, count=4 + 5 * seed, longest=90)
            tiny.stock_loss(stock, examples)
            assert tiny.worst_error(our_gradients(loaded, scorer, examples, thrift)[1], tiny.gradients(stock)) < 1e-4
            scorer.score(build_pack(examples), thrift)  # as validation does
    assert scorer.fast.compiled and "Going on without" not in capsys.readouterr().err


@pytest.mark.parametrize("fault", [lambda *x: 1 / 0, lambda *x: 1.1 * kernels.swiglu(*x)], ids=["raises", "wrong"])
def test_a_compiled_kernel_that_fails_is_dropped_alone(family, monkeypatch, capsys, fault):
    monkeypatch.setattr(compiling, "_compile", lambda function: fault if function is kernels.swiglu else function)
    scorer = prepared(family("llama")[1], compiled=True)[1]
    assert (scorer.fast.name, scorer.rejected) == ("fused", [])
    assert [name for name, kernel in vars(scorer.fast.kernels).items() if kernel.has_failed] == ["swiglu"]
    assert capsys.readouterr().err.count("Going on without the compiled swiglu") == 1


def test_a_variant_that_is_first_met_in_mid_run_is_checked_too(monkeypatch):
    monkeypatch.setattr(compiling, "_compile", lambda _: lambda x, power: x**2)
    kernel, x = compiling.Compiled(torch.pow), torch.full((5, 3), 2.0)
    assert kernel(x, 2).eq(4).all() and not kernel.has_failed
    assert kernel(x, 3).eq(8).all() and kernel.has_failed


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("kernel", "window"), [(varlen.Flash(), None), (varlen.Flash(), 7), (varlen.MemoryEfficient(), None)]
)
def test_one_variable_length_call_is_attention_over_the_forest(offer, seed, kernel, window):
    offer(kernel)
    pack = build_pack(tiny.forest(seed, count=2 + seed), share=seed != 1)
    real, pack = len(pack), padded(pack, len(pack) + seed % 3 * 5, len(pack.rows))
    size = pack.size  # or with room to spare, as a graph has
    size = size._replace(examples=size.examples + 3, tokens=size.tokens + 11, longest=len(pack)) if seed > 4 else size
    inputs = {name: torch.tensor(array) for name, array in varlen.run_arrays(pack, size).items()}
    qkv = [torch.randn(len(pack), heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    outputs = (
        attention.ForestAttention(pack, size, inputs)(*qkv, 0.3, window, None),
        dense_attention(pack, window, None)(*qkv),
    )
    got, expected = ([y[:real].detach(), *torch.autograd.grad(y[:real].square().sum(), qkv)] for y in outputs)
    assert max(map(tiny.error, got, expected)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "gpt2"])
def test_models_on_the_flash_kernel(family, offer, name):
    offer(varlen.Flash())
    examples, stock = tiny.forest(), tiny.stock_tuned(*family(name))
    tiny.stock_loss(stock, examples)
    expected, (loaded, scorer) = tiny.gradients(stock), prepared(family(name)[1])
    assert not scorer.rejected
    for thrift in (Thrift(), Thrift(2, 2)):
        attention.choose_kernel.cache_clear()  # so that it is tried out in a layer that is recomputed
        assert tiny.worst_error(our_gradients(loaded, scorer, examples, thrift)[1], expected) < 1e-4


def test_an_attention_kernel_with_a_wrong_window_gives_way_only_where_there_is_one(offer, capsys):
    class OneKeyMore(varlen.Flash):
        def _options(self, scale, window):
            return super()._options(scale, window and window + 1)

    offer(wrong := OneKeyMore(), right := varlen.Flash())
    heads = attention.Heads(torch.device("cpu"), torch.bfloat16, 4, 2, 16, 16, has_window=True, has_cap=False)
    assert attention.choose_kernel(heads) is right
    assert attention.choose_kernel(heads._replace(has_window=False)) is wrong
    assert "Going on without flash attention: its results differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "has_window", "has_cap", "expected"),
    [
        ((8, 9), torch.bfloat16, 256, True, False, ["Flash"]),
        ((9, 0), torch.bfloat16, 128, False, False, ["Flash", "MemoryEfficient"]),
        ((9, 0), torch.bfloat16, 512, False, False, ["MemoryEfficient"]),
        ((9, 0), torch.float32, 128, False, False, ["MemoryEfficient"]),
        ((7, 5), torch.float16, 128, False, False, ["MemoryEfficient"]),
        ((7, 5), torch.float16, 128, True, False, []),
        ((9, 0), torch.bfloat16, 128, False, True, []),
    ],
)
def test_kernels_by_card(monkeypatch, capability, dtype, width, has_window, has_cap, expected):
    monkeypatch.setattr(attention, "capability", lambda _: capability)
    heads = attention.Heads(torch.device("cuda"), dtype, 8, 2, width, width, has_window, has_cap)
    assert [type(kernel).__name__ for kernel in attention.fused_kernels(heads)] == expected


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


def capture_by_running_again(compute, inputs, pool):
    """Like a real graph, it sees only the tensors that it was recorded with."""
    output = torch.empty(len(inputs["rows"]))
    return output, lambda: output.copy_(compute(inputs))


def with_graphs(family, monkeypatch):
    loaded, scorer = prepared(family("mistral")[1])
    flat = optimizer.Optimizer([p for p in loaded.model.parameters() if p.requires_grad], "adamw", 0).gradient
    monkeypatch.setattr(graphs, "_capture", capture_by_running_again)
    monkeypatch.setattr(graphs, "_recording_stream", nullcontext)
    packs, results = [build_pack(tiny.forest(seed, count=3 + seed % 5)) for seed in range(16)], []
    for sizes in ({}, graphs.common_sizes(packs[:12], repeats=10)):
        scorer.record_graphs(sizes, flat, dropout=False)
        flat.zero_()
        logprobs = [scorer.backward(pack, np.ones(len(pack.rows)), Thrift(), False) for pack in packs]
        results.append(torch.cat([*logprobs, flat]))
    assert tiny.error(*results) < 1e-5
    return [any(graph.holds(pack) for graph in scorer.graphs) for pack in packs]


def test_graphs_replay_other_packs(family, monkeypatch, offer):
    offer(varlen.Flash())
    assert sum(with_graphs(family, monkeypatch)) >= 14


def test_a_graph_that_replays_wrongly_is_dropped_and_does_no_harm(family, monkeypatch, capsys):
    assert not any(with_graphs(family, monkeypatch))  # the tiles are those of the pack that was recorded
    assert "Going on without CUDA graphs: its results differ" in capsys.readouterr().err


def test_graphs_go_to_the_commonest_sizes_and_not_the_first(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    lengths = [1000] * 2 + [700] * 3 + [100, 120] * 4 + [300] * 6
    packs = [build_pack([Example(np.ones(n + 1, np.int32), np.arange(n + 1) > 0)]) for n in lengths]
    assert list(graphs.common_sizes(packs, repeats=5)) == [Size(384, 384, 1, 384, 384), Size.of_one(128)]
    assert list(graphs.common_sizes(packs, repeats=1)) == [Size.of_one(128)]  # the other wouldn't repay its recording


def test_without_bfloat16_a_model_that_overflows_float16_gets_float32(monkeypatch):
    monkeypatch.setattr(device, "capability", lambda _: (7, 5))
    chosen = [device.compute_dtype("auto", torch.device("cuda"), kind) for kind in ("qwen3", "gemma2", "gemma3_text")]
    assert chosen == [torch.float16, torch.float32, torch.float32]


def test_any_other_model_that_overflows_float16_is_refused(config, tmp_path):
    config["model"] = tiny.make_model(tmp_path / "model", "granite", embedding_multiplier=1e6)
    with pytest.raises(qlora_kit.UserError, match=r"overflows in float16.*float32"):
        qlora_kit.train(config, "quantization.compute_dtype=float16")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_what_counts_as_out_of_memory(text, expected):
    assert device.is_out_of_memory(RuntimeError(text)) == expected


def test_generation_and_the_stock_path_keep_cudnn_out(family):
    loaded, seen = qlora_kit.load(family("hybrid")[1], dtype="float32"), []
    loaded.model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    qlora_kit.chat(loaded, "the river", max_new_tokens=2)
    loaded.scoring()[0].score(build_pack(tiny.forest()[:1]), Thrift())
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_layer_inputs_come_back_whole_from_the_host(monkeypatch):
    monkeypatch.setattr(recompute, "PIECE", 4)
    x = torch.randn(3, 5, requires_grad=True)
    with recompute._kept_on_host():
        y = x.T.square().sum()
    assert torch.equal(torch.autograd.grad(y, x)[0], 2 * x)


def test_which_marker_expressions_show_the_gpu():
    assert all(map(wants_gpu, ["gpu", "gpu or paging", "gpu and not paging", "(paging)"]))
    assert not any(map(wants_gpu, ["", "not paging", "hub and not gpu", "not (gpu or paging)"]))


def test_the_optimizer_doesnt_wait_for_the_device(monkeypatch):
    monkeypatch.setattr("bitsandbytes.optim.optimizer.sync_gpu", lambda _: pytest.fail("it waited"))
    adamw = optimizer.Optimizer([weight := torch.nn.Parameter(torch.ones(3, 5))], "paged_adamw_32bit", 0)
    weight.grad += 1
    adamw.step(0.25)
    assert weight.flatten().tolist() == pytest.approx([0.75] * 15)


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
