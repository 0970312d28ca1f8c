"""The paths against stock transformers + PEFT + bitsandbytes, one example at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import qlora_kit
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.packing import build_pack

import tiny
from driving import PATHS, our_gradients, prepared


@pytest.mark.parametrize("name", PATHS)
def test_float32_loss_and_every_gradient(family, name):
    examples, stock = tiny.forest(), tiny.stock_tuned(*family(name))
    expected_loss, expected = tiny.stock_loss(stock, examples), tiny.gradients(stock)
    engine = prepared(family(name)[1])
    assert str(engine.paths) == "packed" if PATHS[name] == "packed" else "carries state" in str(engine.paths)
    for recomputing in (Recomputation(), Recomputation(1), Recomputation(2, slices=3)):
        loss, got = our_gradients(engine, examples, recomputing)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert tiny.worst_error(got, expected) < 1e-4


@pytest.mark.parametrize("name", [name for name in PATHS if name not in ("tied", "longrope")])
def test_bfloat16_is_no_less_exact_than_stock(family, name):
    examples, results = tiny.forest(count=10), []
    for dtype in (torch.float32, torch.bfloat16):
        stock = tiny.stock_tuned(*family(name), dtype=dtype)
        tiny.stock_loss(stock, examples)
        results.append(tiny.gradients(stock))
    engine = prepared(family(name)[1], "bfloat16")
    assert str(engine.paths) == "packed" if PATHS[name] == "packed" else "carries state" in str(engine.paths)
    got = our_gradients(engine, examples)[1]
    assert tiny.overall_error(got, results[0]) < 1.5 * tiny.overall_error(results[1], results[0])


@pytest.mark.parametrize("name", PATHS)
def test_editing_one_example_leaves_the_others_unchanged(family, name):
    loaded = qlora_kit.load(family(name)[1], dtype="float32")
    examples = tiny.forest(1)
    edited = [replace(examples[0], ids=examples[0].ids + 1), *examples[1:]]
    before, after = ([logprobs for logprobs, _ in loaded.engine.score(batch)] for batch in (examples, edited))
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
    engine = prepared(folder, quantization=kind)
    assert str(engine.paths) == "packed"
    assert tiny.worst_error(our_gradients(engine, tiny.forest())[1], tiny.gradients(stock)) < 1e-4


@pytest.mark.parametrize("name", ["tied", "gemma3"])
def test_trained_rows_of_tied_and_scaled_embeddings(family, tmp_path, name):
    folder = tiny.random_adapter(family(name)[0], tmp_path, trainable_token_indices=[*range(200, 100, -1), 7])
    stock = tiny.stock_tuned(family(name)[0], folder)
    tiny.stock_loss(stock, tiny.forest())
    engine = prepared(folder)
    assert not engine.paths.rejected
    assert tiny.worst_error(our_gradients(engine, tiny.forest())[1], tiny.gradients(stock)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_dense_weight_or_logits_are_kept_for_backward(family, name):
    engine = prepared(family(name)[1])
    pack, shapes = build_pack(tiny.forest(3)), set()
    assert engine.planner
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.add(tuple(t.shape)) or t, lambda t: t):
        our_gradients(engine, pack.examples)
    weights = {tuple(module.weight.shape) for module in engine.base.linears.values()}
    assert (len(engine.paths.fast.work(pack, Recomputation()).pack), 64) in shapes
    assert not shapes & (weights | {shape[::-1] for shape in weights})
    assert not any(tiny.SHAPE["vocab_size"] in shape for shape in shapes)


def test_generation_and_the_stock_path_keep_cudnn_out(family):
    loaded, seen = qlora_kit.load(family("hybrid")[1], dtype="float32"), []
    loaded.model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    qlora_kit.chat(loaded, "the river", max_new_tokens=2)
    loaded.engine.score(tiny.forest()[:1])
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()
