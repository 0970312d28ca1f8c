from unittest import mock

import pytest
import torch

from qlora_kit.backend import backend_of
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels import attention, tiles, varlen
from qlora_kit.kernels.weighing import Weighing
from qlora_kit.packing import build_pack, padded

import tiny
from driving import our_gradients, prepared
from formulas import agree, dense_attention
from tiny import error, forest

CPU = backend_of("cpu")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "cap"), [(None, None), (9, 1.5), (9, None)])
def test_tiled_attention(seed, window, cap):
    pack = build_pack(forest(seed, count=9, longest=10 + 50 * seed))
    tiled, n = tiles.TiledAttention(pack, CPU), len(pack)
    assert agree(
        lambda *x: tiled(*x, Weighing(0.3, window, cap)),
        dense_attention(pack, window, cap),
        (n, 6, 8),
        (n, 2, 8),
        (n, 2, 8),
    )


@pytest.mark.parametrize("kernels", [[], [varlen.Flash()]], ids=["tiles", "flash"])
def test_a_sink_is_one_more_key_without_a_value(offer, kernels):
    offer(*kernels)
    pack, sinks = build_pack(forest(1)), torch.linspace(-1, 3, 6)
    inputs = {name: torch.tensor(array) for name, array in varlen.run_arrays(pack, pack.size).items()}
    rows, n = torch.arange(len(pack)), len(pack)
    sees = (rows <= rows[:, None]) & (rows[:, None] < torch.tensor(pack.subtree_end))

    def plain(q, k, v):
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        scores = (0.3 * torch.einsum("ihd,jhd->hij", q, k)).masked_fill(~sees, -torch.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, n, 1)], 2).softmax(2)[..., :n]
        return torch.einsum("hij,jhd->ihd", weights, v)

    attend = attention.ForestAttention(pack, inputs)
    assert agree(lambda *x: attend(*x, Weighing(0.3, sinks=sinks)), plain, (n, 6, 8), (n, 2, 8), (n, 2, 8))


def test_attention_in_bfloat16_keeps_its_scores_in_float32():
    """Keys with a large bias, as Qwen2's have. The scores reach the hundreds, where bfloat16's steps are 1 or more."""
    torch.manual_seed(0)
    pack, before = build_pack(forest(0, count=9, longest=200)), torch.backends.mkldnn.matmul.fp32_precision
    q, k, v = (torch.randn(len(pack), heads, 32) for heads in (6, 2, 2))
    q, k, v = (x.bfloat16() for x in (q, k + 100, v))
    got = tiles.TiledAttention(pack, CPU)(q, k, v, Weighing(0.25))
    assert error(got, dense_attention(pack, None, None)(q.double() * (0.25 / 0.3), k.double(), v.double())) < 0.01
    assert torch.backends.mkldnn.matmul.fp32_precision == before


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
        attention.ForestAttention(pack, inputs, size)(*qkv, Weighing(0.3, window)),
        dense_attention(pack, window, None)(*qkv),
    )
    got, expected = ([y[:real].detach(), *torch.autograd.grad(y[:real].square().sum(), qkv)] for y in outputs)
    assert max(map(tiny.error, got, expected)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "gpt2"])
def test_models_on_the_flash_kernel(family, offer, name):
    offer(varlen.Flash())
    examples, stock = tiny.forest(), tiny.stock_tuned(*family(name))
    tiny.stock_loss(stock, examples)
    expected, engine = tiny.gradients(stock), prepared(family(name)[1])
    assert not engine.paths.rejected
    for recomputing in (Recomputation(), Recomputation(2, 2)):
        attention.choose_kernel.cache_clear()  # so that it is tried out in a layer that is recomputed
        assert tiny.worst_error(our_gradients(engine, examples, recomputing)[1], expected) < 1e-4


def test_an_attention_kernel_with_a_wrong_window_gives_way_only_where_there_is_one(offer, capsys):
    class OneKeyMore(varlen.Flash):
        def _options(self, scale, window):
            return super()._options(scale, window and window + 1)

    offer(wrong := OneKeyMore(), right := varlen.Flash())
    heads = attention.Heads(CPU, torch.bfloat16, 4, 2, 16, 16, has_window=True, has_cap=False)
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
def test_kernels_by_card(capability, dtype, width, has_window, has_cap, expected):
    heads = attention.Heads(mock.Mock(capability=capability), dtype, 8, 2, width, width, has_window, has_cap)
    assert [type(kernel).__name__ for kernel in attention.fused_kernels(heads)] == expected
