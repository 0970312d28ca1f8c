import re

import numpy as np
import pytest
from bitsandbytes.functional import has_avx512bf16

import qlora_kit
from qlora_kit.adapters import attaching
from qlora_kit.config import Lora
from qlora_kit.engine import wiring
from qlora_kit.kernels import linear
from qlora_kit.kernels.attention import ForestAttention
from qlora_kit.kernels.elementwise import Gated

import tiny
from driving import engine_for, prepared


def test_the_probe_rejects_a_wrong_kernel(family, monkeypatch):
    monkeypatch.setattr(Gated, "backward", staticmethod(lambda ctx, dy: (None, dy, dy, None)))
    for dtype in ("float32", "bfloat16"):
        assert re.fullmatch("packed; not with shortcuts: .* differs .*", str(prepared(family("llama")[1], dtype).paths))


def new_adapter(folder, dtype):
    """As a run starts, with a B of zeros."""
    loaded = qlora_kit.load(folder, quantization="nf4", dtype=dtype)
    attaching.new_adapter(loaded.model, loaded.base, Lora(), [], 0)
    return loaded


def wrong_da(monkeypatch, model):
    add, is_a = linear.add_gradient, {p: "lora_A" in name for name, p in model.named_parameters()}
    monkeypatch.setattr(linear, "add_gradient", lambda p, g, scale: add(p, g, scale * (1.5 if is_a[p] else 1)))


def one_wrong_layer(monkeypatch, model):
    """Its adapter's scale is half what it should be."""
    projection_of, layer = wiring.projection_of, model.model.layers[-2].self_attn.k_proj

    def halved(module, keys):
        projection = projection_of(module, keys)
        projection.factors.scale /= 2 if module is layer else 1
        return projection

    monkeypatch.setattr(wiring, "projection_of", halved)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.hub)])
@pytest.mark.parametrize(("fault", "named"), [(wrong_da, "lora_A"), (one_wrong_layer, "")])
def test_the_probe_rejects_a_fault_in_the_adapters(family, monkeypatch, dtype, real, fault, named):
    if real and (dtype == "float32" or not has_avx512bf16()):
        pytest.skip("only bfloat16 is hard, and it is slow where it is emulated")
    loaded = new_adapter("HuggingFaceTB/SmolLM2-135M" if real else family("llama")[0], dtype)
    assert not engine_for(loaded).paths.rejected
    fault(monkeypatch, loaded.model)
    engine = engine_for(loaded)
    assert engine.paths.fast is engine.paths.stock
    assert all("differs" in reason and named in reason for reason in engine.paths.rejected)
    assert not any(p.any() for name, p in loaded.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mistral", "gemma3"])
@pytest.mark.parametrize("wrong", [lambda window: window + 1, lambda window: None], ids=["one more", "none"])
def test_a_wrong_window_limits_packing_to_examples_inside_it(tmp_path, monkeypatch, dtype, name, wrong):
    loaded = new_adapter(tiny.make_model(tmp_path, name, sliding_window=512), dtype)
    assert engine_for(loaded).paths.fast.longest == np.inf
    attend = ForestAttention.__call__

    def attend_wrongly(self, q, k, v, weighing):
        return attend(self, q, k, v, weighing._replace(window=weighing.window and wrong(weighing.window)))

    monkeypatch.setattr(ForestAttention, "__call__", attend_wrongly)
    engine = engine_for(loaded)
    assert (engine.paths.fast.longest, loaded.model.config.sliding_window) == (512, 512)
    assert "past its window" in engine.paths.rejected[0]


def test_any_other_model_that_overflows_float16_is_refused(config, tmp_path):
    config["model"] = tiny.make_model(tmp_path / "model", "granite", embedding_multiplier=1e6)
    with pytest.raises(qlora_kit.UserError, match=r"overflows in float16.*float32"):
        qlora_kit.train(config, "quantization.compute_dtype=float16")
