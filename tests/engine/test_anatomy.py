"""Shortcuts go to the modules that do exactly what they do, whatever the family."""

from collections import Counter

import pytest
from transformers import AutoConfig

from qlora_kit.backend import backend_of
from qlora_kit.config import Quantization
from qlora_kit.engine.anatomy import anatomy_of
from qlora_kit.engine.shortcuts import GatedMlp, RmsNorm, RotaryAttention
from qlora_kit.hub import Repo
from qlora_kit.weights.base import Base

import tiny


def anatomy(folder, kind, **settings):
    """From a config alone."""
    AutoConfig.for_model(kind, **tiny.SHAPE | settings).save_pretrained(folder)
    return anatomy_of(Base(Repo(str(folder)), Quantization(), backend_of("cpu")))


def test_llama(tmp_path):
    found = anatomy(tmp_path, "llama", rms_norm_eps=1e-4)
    assert Counter(found.shortcuts.values()) == {
        RmsNorm(1e-4, adds_one=False): 5,
        GatedMlp("silu"): 2,
        RotaryAttention(0.25, has_window=False, cap=None): 2,
    }
    assert [[name.rpartition(".")[2] for name in names] for names in found.same_input[:2]] == [
        ["q_proj", "k_proj", "v_proj"],
        ["gate_proj", "up_proj"],
    ]
    assert found.last_mlp == "model.layers.1.mlp"


def test_gemma(tmp_path):
    found = anatomy(tmp_path, "gemma2", query_pre_attn_scalar=4, **tiny.FAMILIES["gemma2"][1])
    assert Counter(found.shortcuts.values()) == {
        RmsNorm(1e-6, adds_one=True): 9,
        GatedMlp("gelu"): 2,
        RotaryAttention(0.5, has_window=True, cap=2): 1,
        RotaryAttention(0.5, has_window=False, cap=2): 1,
    }


@pytest.mark.parametrize(
    ("kind", "settings", "left_alone"),
    [
        ("llama", {"hidden_act": "gelu"}, ["0.mlp", "1.mlp"]),  # not the tanh kind
        ("smollm3", {"no_rope_layers": [1, 0]}, ["1.self_attn"]),
        ("olmo", {"clip_qkv": 50.0}, ["0.self_attn", "0.input_layernorm"]),  # and its norm takes the mean out
        ("cohere", {}, ["0.self_attn"]),  # it turns adjacent pairs
        ("ministral3", {"max_position_embeddings": 2**18}, ["0.self_attn"]),  # it scales queries from 16,384 on
    ],
)
def test_a_module_that_only_looks_alike_is_left_alone(tmp_path, kind, settings, left_alone):
    found = anatomy(tmp_path, kind, **settings)
    assert found.shortcuts and found.same_input
    assert not found.shortcuts.keys() & {f"model.layers.{name}" for name in left_alone}
