"""A tiny model of any family that transformers has, in the class that its hub checkpoints have.

The family's default config is shrunk key by key. Its layers are picked so that each kind occurs.
"""

import re

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

import tiny

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
LAYERS, MOST_WEIGHTS = 4, 110_000_000
DEPTH = r"num_hidden_layers|n_layers?|num_layers|depth|layers|(en|de)coder_layers|num_(en|de)coder_layers|num_blocks"
SIZES = {  # the first pattern that matches a key gives its size
    r"vocab_size(_per_layer_input)?|(unpadded|decoder|output)_vocab_size": 448,
    r"(linear|mamba|index|indexer)_(\w+_)?(head_?dim|d_head)|mamba_d_state|ssm_state_size|state_size": 32,
    r"qk_(nope|rope)_head_dim|rotary_dim|hidden_size_per_layer_input|swa_qk_(nope|rope)_head_dim": 16,
    r"global_head_dim": 64,
    r"(\w+_)?head_dim|kv_channels|d_kv|d_head|query_pre_attn_scalar": 32,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_ssm": 256,
    r"(\w+_)?(key_value_heads|kv_heads)|linear_num_key_heads|num_query_groups|n_groups|mamba_n_groups": 2,
    r"(\w+_)?(attention_heads|num_heads|n_heads?|value_heads)": 4,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?|d_ff|dff|d_inner|dim_ff|n_inner": 192,
    r"(\w+_)?(hidden_size|embed_dim|embedding_size|projection_dim|output_dim)|d_model|n_embd|emb_dim|lru_width": 128,
    r"word_embed_proj_dim|embedding_dim": 128,
    r"\w+_lora_rank|laurel_rank|adapter_rank": 64,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|experts_per_token": 2,
    r"n_routed_experts|(moe_)?num_(local_)?experts|zero_expert_num": 4,
    r"n_group|topk_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size": 6,
    r"(mamba_)?chunk_size": 16,
    r"\w*codebook_size|ngram_vocab_size_base|encoder_hash_byte_group_vocab": 64,
}
TOWER = {"image_size": 32, "patch_size": 16}
TEXT_CHANGES = {  # for what a default leaves out that the hub's checkpoints have
    "gemma4": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_5": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "qwen3_5_moe": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "gemma3": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "conv"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv", "conv"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"], "position_embedding_type": "nope"},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "bamba": {"attn_layer_indices": [2]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "mistral3": {"model_type": "ministral3"},
    "llama4": {"floor_scale": 40},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
}


def _shrunk(config, is_text):
    """`config` is a dict."""
    depths = [value for key, value in config.items() if re.fullmatch(DEPTH, key) and isinstance(value, int)]
    kinds = config.get("layer_types") or config.get("layers_block_type") or [None] * max([LAYERS, *depths])
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    picked = sorted(list(dict.fromkeys([*firsts, len(kinds) - 1, *range(len(kinds))]))[:LAYERS])
    has_text_config = any(key in config for key in ("text_config", "llm_config"))
    small = {}
    for key, value in config.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in ("per_layer_config", "kv_sharing_modes", "transformers_version"):  # these follow from the others
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value, is_text=key in ("text_config", "llm_config") or (is_text and not has_text_config))
        elif isinstance(value, list) and len(value) == len(kinds) > LAYERS:
            value = [size or value[index] for index in picked]
        elif value is None and key in (
            "head_dim",
            "num_key_value_heads",
            "num_experts_per_tok",
            "moe_intermediate_size",
        ):
            value = size
        elif type(value) is not int:
            pass
        elif re.fullmatch(DEPTH, key):
            value = min(value, LAYERS)
        elif re.search(r"token_(id|index)$", key) and value >= 400:
            value = 400 + len(small) % 48  # past the tokenizer's
        elif size and value:
            value = size if value > 2 else value
        elif not is_text:
            value = TOWER.get(key, value)
        small[key] = value
    if config.get("num_key_value_heads") == config.get("num_attention_heads", 0) or (
        config.get("kv_lora_rank") and "num_key_value_heads" in config and config.get("qk_rope_head_dim")
    ):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if config.get("qk_rope_head_dim") and config.get("head_dim") == config["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if is_text:
        _fit_text(small)
    return small


def _fit_text(config):
    own = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.08}
    own |= {"is_decoder": True, "is_encoder_decoder": False} if "text_config" not in config else {}
    config |= {key: value for key, value in own.items() if key in config}
    rope = config.get("rope_parameters")
    for settings in [rope, *(v for v in rope.values() if isinstance(v, dict))] if rope else ():
        if re.search("vl|qwen3_5|qwen4|omni|glm4v|glm_ocr|cosmos|compass", config["model_type"]):
            half = int(16 * settings.get("partial_rotary_factor", 1))
            settings["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]


def make_config(kind, **changes):
    """`changes` are to its language model."""
    towers = {"vision_config": {}, "audio_config": {}} if kind == "gemma4" else {}
    default = AutoConfig.for_model(kind, **towers)
    config = _shrunk(default.to_dict(), is_text=True)
    text = config.get("text_config") or config
    text |= TEXT_CHANGES.get(kind, TEXT_CHANGES.get(text["model_type"].removesuffix("_text"), {})) | changes
    if text["model_type"] == "gemma4_text":
        text.setdefault("global_head_dim", 64)
    if text["model_type"] == "ministral3":
        rope = AutoConfig.for_model("ministral3").rope_parameters | {"original_max_position_embeddings": 16}
        text |= {"rope_parameters": rope | {"max_position_embeddings": 256}, "max_position_embeddings": 256}
        text |= {"sliding_window": None}
    return type(default).from_dict(config)


def make_model(folder, kind, tokenizer=None, **changes):
    config, model_class = make_config(kind, **changes), getattr(transformers, CLASSES[kind])
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class._from_config(config).parameters())
    if count > MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = model_class._from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1 and parameter.is_floating_point():  # norms and biases that aren't all ones or zeros
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return str(folder)
