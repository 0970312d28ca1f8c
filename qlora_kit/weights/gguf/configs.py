"""A config from a GGUF file's settings. transformers' converter drops RoPE's scaling, and lacks several families."""

from typing import Any

import numpy as np

from qlora_kit.errors import UserError
from qlora_kit.weights.gguf.families import FAMILIES
from qlora_kit.weights.gguf.stored import Stored

Settings = dict[str, Any]
SAME = {  # llama.cpp's name for each of transformers' settings
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
OF_ROPE = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def read_config(architecture: str, own: Settings, table: dict[str, Stored], made: dict[str, np.ndarray]) -> Settings:
    """`own` has the file's settings, without the architecture's name before each."""
    kind = next((kind for kind, family in FAMILIES.items() if family.architecture == architecture), None)
    if not kind:
        known = dict.fromkeys(family.architecture for family in FAMILIES.values())
        raise UserError(f"its architecture is {architecture}, and only {', '.join(known)} are read")
    config = {"model_type": kind, "head_dim": own["embedding_length"] // own["attention.head_count"]}
    config |= {name: own[key] for name, key in SAME.items() if key in own}
    config |= {"num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0), "sliding_window": None}
    config |= {"vocab_size": table["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in table}
    config |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config |= {"attention_bias": "blk.0.attn_output.bias" in table, "mlp_bias": "blk.0.ffn_up.bias" in table}
    config["rope_parameters"] = _rope(own)
    if own.get("expert_count"):
        count = "num_experts" if kind == "qwen3_5_moe_text" else "num_local_experts"
        config |= {count: own["expert_count"], "norm_topk_prob": True}
    if kind == "llama" and made:
        config["rope_parameters"] |= _llama3_scaling(own, made["rope_freqs.weight"])
    if kind.startswith("qwen3_5"):
        config["linear_value_head_dim"] = own["ssm.inner_size"] // own["ssm.time_step_rank"]
        config["rope_parameters"] |= {"mrope_section": own["rope.dimension_sections"][:3], "mrope_interleaved": True}
        config["rope_parameters"]["partial_rotary_factor"] = own["rope.dimension_count"] / config["head_dim"]
    if kind.startswith("gemma"):
        config |= _gemma(config, own)
    if kind == "gemma4_text":
        config |= _gemma4(config, own, table, made["rope_freqs.weight"])
    return config


def _rope(own: Settings) -> Settings:
    kind = own.get("rope.scaling.type", "none")
    if kind == "none":
        return {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    rope = {"rope_type": kind} | {name: own[key] for name, key in OF_ROPE.items() if key in own}
    return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})


def _llama3_scaling(own: Settings, divisors: np.ndarray) -> Settings:
    """Only its result is stored. The original context is the power of two at which the divisors start to rise."""
    wavelengths = 2 * np.pi * own["rope.freq_base"] ** (np.arange(len(divisors)) / len(divisors))
    context = 2 ** int(np.log2(4 * wavelengths[np.argmax(divisors > 1.00001)]))
    scaling = {"factor": round(float(divisors.max()), 3), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "original_max_position_embeddings": context} | scaling


def _gemma(config: Settings, own: Settings) -> Settings:
    layers, pattern = config["num_hidden_layers"], own.get("attention.sliding_window_pattern", 6)
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(layers)]
    near = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == 62 else config["head_dim"]
    return {
        "sliding_window": own["attention.sliding_window"],
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "rope_parameters": {"sliding_attention": near, "full_attention": config["rope_parameters"]},
        "query_pre_attn_scalar": scalar,
    }


def _gemma4(config: Settings, own: Settings, table: dict[str, Stored], divisors: np.ndarray) -> Settings:
    layers, first_full = config["num_hidden_layers"], config["layer_types"].index("full_attention")
    key_heads, inner = (
        np.resize(config[name], layers).tolist() for name in ("num_key_value_heads", "intermediate_size")
    )
    far = {"rope_type": "proportional", "partial_rotary_factor": float((divisors == 1).mean())}
    config["rope_parameters"]["full_attention"] |= far
    return {
        "head_dim": own["attention.key_length_swa"],
        "global_head_dim": own["attention.key_length"],
        "num_key_value_heads": key_heads[0],
        "num_global_key_value_heads": key_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in table,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] > inner[0],
        "vocab_size_per_layer_input": config["vocab_size"],
    }
