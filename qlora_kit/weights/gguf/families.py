"""How llama.cpp wants each family: its settings, and what its code expects of the tensors beyond their names."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor, nn

from qlora_kit.errors import UserError
from qlora_kit.weights.gguf import CONVERTER
from qlora_kit.weights.structure import experts_of

# Of the language model, without its weights. Each may also give tensors that the checkpoint doesn't have.
Settings = Callable[[gguf.GGUFWriter, nn.Module], dict[str, Tensor] | None]
PLAIN_SCALING = {"type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings"}
STILL = 1e30  # a frequency that is divided by this doesn't turn


class Order(NamedTuple):
    """The file's rows or columns are the model's at this index."""

    axis: int
    places: Tensor


class Change(NamedTuple):
    """Of the values or the shape, for the tensors whose names in GGUF match."""

    pattern: str
    to_file: Callable[[Tensor], Tensor]
    to_model: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Family:
    architecture: str
    settings: tuple[Settings, ...]
    order: Callable[[str, Sequence[int], Any], Order | None] | None = None  # from a name in GGUF, a shape, the config
    changes: tuple[Change, ...] = ()
    activation: str = "silu"

    def add_settings(self, writer: gguf.GGUFWriter, decoder: nn.Module) -> dict[str, Tensor]:
        """Returns the tensors that only the file has."""
        return {name: tensor for add in self.settings for name, tensor in (add(writer, decoder) or {}).items()}


def _refuse(what: str) -> UserError:
    return UserError(f"GGUF export doesn't cover this model's {what}. {CONVERTER}")


def _attentions(decoder: nn.Module) -> Iterator[nn.Module]:
    return (layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn"))


def _one_kind_of_head(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config, width = decoder.config, next(_attentions(decoder)).head_dim
    rope = config.rope_parameters
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", None) or config.moe_intermediate_size)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))


def _scaled_rope(writer: gguf.GGUFWriter, rope: dict[str, Any], context: int) -> None:
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn") and rope.keys() <= PLAIN_SCALING:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", context))
    elif rope["rope_type"] not in ("default", "llama3"):
        raise _refuse(f"RoPE scaling ({rope['rope_type']})")


def _rope(writer: gguf.GGUFWriter, decoder: nn.Module) -> dict[str, Tensor]:
    """Llama 3's scaling is a tensor, of what each plain frequency is divided by."""
    config, rope = decoder.config, decoder.config.rope_parameters
    _scaled_rope(writer, rope, config.max_position_embeddings)
    if rope["rope_type"] != "llama3":
        return {}
    scaled = type(decoder.rotary_emb)(config).inv_freq
    return {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled}


def _ministral_rope(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config, rope = decoder.config, decoder.config.rope_parameters
    if rope["rope_type"] != "yarn" or rope.get("mscale") != 1:
        raise _refuse("RoPE scaling")
    _scaled_rope(writer, {key: rope[key] for key in rope.keys() & PLAIN_SCALING}, config.max_position_embeddings)
    writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
    writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


def _delta_net(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config = decoder.config
    is_full = [kind == "full_attention" for kind in config.layer_types]
    interval = is_full.index(True) + 1
    if is_full != [(index + 1) % interval == 0 for index in range(len(is_full))]:
        raise _refuse("order of layers")
    writer.add_full_attention_interval(interval)
    writer.add_rope_dimension_sections([*decoder.rotary_emb.mrope_section, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _experts(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config, experts = decoder.config, list(experts_of(decoder).values())
    if len(experts) != len(decoder.layers) or not getattr(config, "norm_topk_prob", True):
        raise _refuse("routing, or its layers without experts")
    count, _, inner = experts[0].down_proj.shape
    writer.add_expert_count(count)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(inner)
    if shared := getattr(config, "shared_expert_intermediate_size", None):
        writer.add_expert_shared_feed_forward_length(shared)


def _granite_scales(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config = decoder.config
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _gemma_windows(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config = decoder.config
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _gemma3(writer: gguf.GGUFWriter, decoder: nn.Module) -> None:
    config, kinds = decoder.config, [*decoder.config.layer_types, "full_attention"]
    period = kinds.index("full_attention") + 1
    # llama.cpp derives the scale of the scores, and knows the one model that differs by its depth.
    scalar = config.hidden_size // config.num_attention_heads if len(decoder.layers) == 62 else config.head_dim
    if any((kind == "full_attention") != ((index + 1) % period == 0) for index, kind in enumerate(kinds[:-1])):
        raise _refuse("order of layers")
    if config.query_pre_attn_scalar != scalar or config.attn_logit_softcapping:
        raise _refuse("scaling of attention")
    writer.add_sliding_window_pattern(period)
    _scaled_rope(writer, config.rope_parameters["full_attention"], config.max_position_embeddings)


def _gemma4(writer: gguf.GGUFWriter, decoder: nn.Module) -> dict[str, Tensor]:
    config, attentions = decoder.config, list(_attentions(decoder))
    if config.enable_moe_block:
        raise _refuse("experts")
    widths = {attention.is_sliding: attention.head_dim for attention in attentions}
    writer.add_sliding_window_pattern([attention.is_sliding for attention in attentions])
    writer.add_head_count_kv([config.num_attention_heads // each.num_key_value_groups for each in attentions])
    writer.add_feed_forward_length([layer.mlp.up_proj.out_features for layer in decoder.layers])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(widths[False])
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(widths[True])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
    rope = config.rope_parameters["full_attention"]
    if rope["rope_type"] != "proportional" or rope.get("factor", 1) != 1:
        raise _refuse("RoPE scaling")
    writer.add_rope_freq_base(rope["rope_theta"])
    pairs = torch.arange(widths[False] // 2)
    return {"rope_freqs.weight": torch.where(pairs < int(rope["partial_rotary_factor"] * len(pairs)), 1, STILL)}


def _adjacent_pairs(name: str, shape: Sequence[int], config: Any) -> Order | None:
    """llama.cpp's Llama rotates adjacent pairs, and transformers' two halves."""
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-2])
    return Order(0, torch.arange(shape[0]).view(heads, 2, -1).mT.flatten()) if heads else None


def _value_heads_apart(name: str, shape: Sequence[int], config: Any) -> Order | None:
    """The value heads that share a key head lie side by side in transformers, and a whole round apart in llama.cpp."""
    found = re.search(r"attn_qkv|attn_gate|ssm_(alpha|beta|conv1d|dt|out|a)", name)
    if not found:
        return None
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    start = 2 * keys * config.linear_key_head_dim if found[0] in ("attn_qkv", "ssm_conv1d") else 0
    axis = int(found[0] == "ssm_out")
    by_value_head = torch.arange(start, shape[axis]).view(keys, values // keys, -1).transpose(0, 1)
    return Order(axis, torch.cat([torch.arange(start), by_value_head.flatten()]))


_NORMS_WITH_THEIR_ONE = Change(r"(?<!ssm_)norm\.weight$", lambda x: x + 1, lambda x: x - 1)
_DELTA_NET = (
    _NORMS_WITH_THEIR_ONE,
    Change(r"ssm_a$", lambda x: -x.exp(), lambda x: (-x).log()),
    Change("ssm_conv1d", lambda x: x[:, 0], lambda x: x[:, None]),
    Change("ffn_gate_inp_shexp", lambda x: x[0], lambda x: x.reshape(1, -1)),
)
_PLAIN, _GELU = (_one_kind_of_head, _rope), "gelu_pytorch_tanh"
_LLAMA = Family("llama", _PLAIN, _adjacent_pairs)
FAMILIES = {  # by the language model's type
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Family("mistral3", (_one_kind_of_head, _ministral_rope), _adjacent_pairs),
    "qwen2": Family("qwen2", _PLAIN),
    "qwen3": Family("qwen3", _PLAIN),
    "qwen3_5_text": Family("qwen35", (*_PLAIN, _delta_net), _value_heads_apart, _DELTA_NET),
    "qwen3_moe": Family("qwen3moe", (*_PLAIN, _experts)),
    "qwen3_5_moe_text": Family("qwen35moe", (*_PLAIN, _delta_net, _experts), _value_heads_apart, _DELTA_NET),
    "granitemoe": Family("granitemoe", (*_PLAIN, _granite_scales, _experts), _adjacent_pairs),
    "gemma3_text": Family(
        "gemma3", (_one_kind_of_head, _gemma_windows, _gemma3), None, (_NORMS_WITH_THEIR_ONE,), _GELU
    ),
    "gemma4_text": Family("gemma4", (_gemma_windows, _gemma4), activation=_GELU),
}
