"""The fast paths against stock transformers + PEFT + bitsandbytes, one example at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from bitsandbytes.functional import has_avx512bf16

import qlora_kit
from qlora_kit.config import Lora
from qlora_kit.model import adapter, block, linear
from qlora_kit.model.attention import ForestAttention
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.plan import Plan
from qlora_kit.model.probe import TEXT, choose_path
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import build_pack

import tiny

PATHS = dict.fromkeys(tiny.FAMILIES, "packed") | {"hybrid": "stock"}
PATHS |= dict.fromkeys(["llama", "tied", "mistral", "qwen2", "qwen3"], "fused")


def prepared(folder, dtype="float32", quantization="nf4", **options):
    loaded = qlora_kit.load(folder, quantization=quantization, dtype=dtype)
    return loaded, choose_path(loaded.model, loaded.chat.tokenizer(TEXT).input_ids, **options)


def our_gradients(loaded, scorer, examples, thrift=None, dropout=False):
    plan = Plan(Footprint.of(loaded.base, "fused", 4), 2**32, scorer.fast.longest, share=not dropout)
    count, loss = sum(len(example.targets) for example in examples), 0
    for _, pack in plan.packs(examples):
        weights = np.bincount(pack.pair) / count
        loss -= scorer.backward(pack, weights, thrift or Thrift(), dropout).cpu().numpy() @ weights
    return loss, tiny.gradients(loaded.model)


@pytest.mark.parametrize("name", PATHS)
def test_float32_loss_and_every_gradient(family, name):
    examples, stock = tiny.forest(), tiny.stock_tuned(*family(name))
    expected_loss, expected = tiny.stock_loss(stock, examples), tiny.gradients(stock)
    loaded, scorer = prepared(family(name)[1])
    assert scorer.fast.name == PATHS[name], scorer.rejected
    for thrift in (Thrift(), Thrift(1), Thrift(2, slices=3)):
        loss, got = our_gradients(loaded, scorer, examples, thrift)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert tiny.worst_error(got, expected) < 1e-4


@pytest.mark.parametrize("name", [name for name in PATHS if name not in ("tied", "longrope")])
def test_bfloat16_is_no_less_exact_than_stock(family, name):
    examples, results = tiny.forest(count=10), []
    for dtype in (torch.float32, torch.bfloat16):
        stock = tiny.stock_tuned(*family(name), dtype=dtype)
        tiny.stock_loss(stock, examples)
        results.append(tiny.gradients(stock))
    loaded, scorer = prepared(family(name)[1], "bfloat16")
    assert scorer.fast.name == PATHS[name], scorer.rejected
    got = our_gradients(loaded, scorer, examples)[1]
    assert tiny.overall_error(got, results[0]) < 1.5 * tiny.overall_error(results[1], results[0])


@pytest.mark.parametrize("name", PATHS)
def test_editing_one_example_leaves_the_others_unchanged(family, name):
    loaded = qlora_kit.load(family(name)[1], dtype="float32")
    (scorer, plan), examples = loaded.scoring(), tiny.forest(1)
    edited = [replace(examples[0], ids=examples[0].ids + 1), *examples[1:]]
    before, after = ([logprobs for logprobs, _ in plan.map(batch, scorer.score)] for batch in (examples, edited))
    assert np.abs(before[0] - after[0]).max() > 0.1
    assert np.abs(np.concatenate(before[1:]) - np.concatenate(after[1:])).max() < 2e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True},
        {"target_modules": ["v_proj", "lm_head", "embed_tokens"]},
        {"trainable_token_indices": {"embed_tokens": list(range(5, 200)), "lm_head": list(range(5, 200))}},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"use_dora": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("kind", ["fp4", "none"])
def test_other_adapters_and_bases(family, tmp_path, settings, kind):
    model = family("llama")[0]
    folder = tiny.random_adapter(model, tmp_path, **settings)
    stock = tiny.stock_tuned(model, folder, kind=kind)
    tiny.stock_loss(stock, tiny.forest())
    loaded, scorer = prepared(folder, quantization=kind)
    assert scorer.fast.name == ("packed" if "use_dora" in settings else "fused"), scorer.rejected
    assert tiny.worst_error(our_gradients(loaded, scorer, tiny.forest())[1], tiny.gradients(stock)) < 1e-4


@pytest.mark.parametrize("name", ["tied", "gemma3"])
def test_trained_rows_of_tied_and_scaled_embeddings(family, tmp_path, name):
    folder = tiny.random_adapter(family(name)[0], tmp_path, trainable_token_indices=[*range(200, 100, -1), 7])
    stock = tiny.stock_tuned(family(name)[0], folder)
    tiny.stock_loss(stock, tiny.forest())
    loaded, scorer = prepared(folder)
    assert not scorer.rejected
    assert tiny.worst_error(our_gradients(loaded, scorer, tiny.forest())[1], tiny.gradients(stock)) < 1e-4


def test_the_probe_rejects_a_wrong_kernel(family, monkeypatch):
    monkeypatch.setattr(block.SwiGLU, "backward", staticmethod(lambda ctx, dy: (None, dy, dy)))
    for dtype in ("float32", "bfloat16"):
        scorer = prepared(family("llama")[1], dtype)[1]
        assert scorer.fast.name == "packed"
        assert "differ" in scorer.rejected[0]


def new_adapter(folder, dtype):
    """As a run starts, with a B of zeros."""
    loaded = qlora_kit.load(folder, quantization="nf4", dtype=dtype)
    adapter.new_adapter(loaded.model, loaded.base, Lora(), [], 0)
    return loaded.model, loaded.chat.tokenizer(TEXT).input_ids


def wrong_da(monkeypatch, model):
    add, is_a = linear._add_gradient, {p: "lora_A" in name for name, p in model.named_parameters()}
    monkeypatch.setattr(linear, "_add_gradient", lambda p, g, scale: add(p, g, scale * (1.5 if is_a[p] else 1)))


def one_wrong_layer(monkeypatch, model):
    """Its adapter's scale is half what it should be."""
    of, layer = linear.Projection.of, model.model.layers[-2].self_attn.k_proj
    halved = lambda m, keys: replace(of(m, keys), scale=m.scaling["default"] / 2)  # noqa: E731
    monkeypatch.setattr(linear.Projection, "of", lambda m, keys: (halved if m is layer else of)(m, keys))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.hub)])
@pytest.mark.parametrize(("fault", "named"), [(wrong_da, "lora_A"), (one_wrong_layer, "")])
def test_the_probe_rejects_a_fault_in_the_adapters(family, monkeypatch, dtype, real, fault, named):
    if real and (dtype == "float32" or not has_avx512bf16()):
        pytest.skip("only bfloat16 is hard, and it is slow where it is emulated")
    model, sample = new_adapter("HuggingFaceTB/SmolLM2-135M" if real else family("llama")[0], dtype)
    assert not choose_path(model, sample).rejected
    fault(monkeypatch, model)
    scorer = choose_path(model, sample)
    assert scorer.fast is scorer.stock
    assert all("differs" in reason and named in reason for reason in scorer.rejected)
    assert not any(p.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mistral", "gemma3"])
@pytest.mark.parametrize("wrong", [lambda window: window + 1, lambda window: None], ids=["one more", "none"])
def test_a_wrong_window_limits_packing_to_examples_inside_it(tmp_path, monkeypatch, dtype, name, wrong):
    model, sample = new_adapter(tiny.make_model(tmp_path, name, sliding_window=512), dtype)
    assert choose_path(model, sample).fast.longest == np.inf
    attend = ForestAttention.__call__
    monkeypatch.setattr(ForestAttention, "__call__", lambda *x: attend(*x[:5], x[5] and wrong(x[5]), x[6]))
    scorer = choose_path(model, sample)
    assert (scorer.fast.longest, model.config.sliding_window) == (512, 512)
    assert "past its window" in scorer.rejected[0]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_dense_weight_or_logits_are_kept_for_backward(family, name):
    loaded, scorer = prepared(family(name)[1])
    pack, shapes = build_pack(tiny.forest(3)), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.add(tuple(t.shape)) or t, lambda t: t):
        scorer.backward(pack, np.ones(len(pack.rows)), Thrift(), False)
    weights = {tuple(module.weight.shape) for module in loaded.base.linears.values()}
    assert (len(scorer.fast.sized(pack)), 64) in shapes
    assert not shapes & (weights | {shape[::-1] for shape in weights})
    assert not any(tiny.SHAPE["vocab_size"] in shape for shape in shapes)
