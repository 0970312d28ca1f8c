"""A checkpoint of a real model's shape, in NF4, with random weights: `python shapes.py NAME FOLDER`.

For the rehearsal, which reads no values, the weights can instead be 16-bit zeros that take no room on the disk.
"""

import json
import math
import sys
from pathlib import Path
from string import ascii_lowercase
from typing import Any


def _shape(
    kind: str, layers: int, width: int, inner: int, heads: int, key_heads: int, words: int, tied: bool
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}
    return {"model_type": kind, **sizes, **attention, "tie_word_embeddings": tied, "max_position_embeddings": 131072}


def _qwen3_5(
    layers: int,
    width: int,
    inner: int,
    heads: int,
    key_heads: int,
    delta_keys: int,
    delta_values: int,
    words: int,
    tied: bool,
) -> dict[str, Any]:
    delta = {"linear_num_key_heads": delta_keys, "linear_num_value_heads": delta_values, "head_dim": 256}
    return _shape("qwen3_5_text", layers, width, inner, heads, key_heads, words, tied) | delta


def _gemma4(
    layers: int, width: int, inner: int, heads: int, key_heads: int, words: int, period: int, sharing: int
) -> dict[str, Any]:
    """Every so many layers attend to everything, and the last ones use earlier layers' keys."""
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    own = {"head_dim": 256, "layer_types": kinds, "num_kv_shared_layers": sharing, "vocab_size_per_layer_input": words}
    return (
        _shape("gemma4_text", layers, width, inner, heads, key_heads, words, True)
        | own
        | {"final_logit_softcapping": 30.0}
    )


def _experts(kind: str, count: int, active: int, inner: int) -> dict[str, Any]:
    return {"model_type": kind, "num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": inner}


GEMMA4_EXPERTS = {"enable_moe_block": True, "top_k_experts": 8, "hidden_size_per_layer_input": 0}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "sliding_window": 1024}
GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
SHAPES = {
    "tiny": _shape("qwen3", 2, 128, 256, 2, 1, 1024, True),
    "Qwen3-128": _shape("qwen3", 2, 128, 256, 2, 1, 49152, True),
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, 151936, True),
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, 16, 8, 151936, True),
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, 151936, False),
    "Llama-3.1-8B": _shape("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "LLaMA-65B": _shape("llama", 80, 8192, 22016, 64, 64, 32000, False),
    "Gemma-2-2B": _shape("gemma2", 26, 2304, 9216, 8, 4, 256000, True) | {"head_dim": 256, "sliding_window": 4096},
    "Gemma-3-1B": _shape("gemma3_text", 26, 1152, 6912, 4, 1, 262144, True) | {"head_dim": 256, "sliding_window": 512},
    "Qwen3.5-512": _qwen3_5(8, 512, 1792, 4, 1, 8, 8, 49152, True),
    "Qwen3.5-0.8B": _qwen3_5(24, 1024, 3584, 8, 2, 16, 16, 248320, True),
    "Qwen3.5-9B": _qwen3_5(32, 4096, 12288, 16, 4, 16, 32, 248320, False),
    "Gemma-4-512": _gemma4(10, 512, 2048, 4, 1, 49152, 5, 4) | {"hidden_size_per_layer_input": 128},
    "Gemma-4-E4B": _gemma4(42, 2560, 10240, 8, 2, 262144, 6, 18),
    "Qwen3-30B-A3B": _shape("qwen3", 48, 2048, 6144, 32, 4, 151936, False) | _experts("qwen3_moe", 128, 8, 768),
    "Qwen3.5-35B-A3B": _qwen3_5(40, 2048, 512, 16, 2, 16, 32, 248320, False)
    | _experts("qwen3_5_moe_text", 256, 8, 512),
    "Gemma-4-26B-A4B": _gemma4(30, 2816, 2112, 16, 8, 262144, 6, 0)
    | (_experts("gemma4_text", 128, 8, 704) | GEMMA4_EXPERTS | GEMMA4_LARGE),
    "gpt-oss-20b": _shape("gpt_oss", 24, 2880, 2880, 64, 8, 201088, False) | GPT_OSS,
}
WORDS = [f" {first}{second}" for first in ascii_lowercase for second in ascii_lowercase]  # each is one token
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _write_description(name: str, folder: Path) -> Any:
    """The tokenizer and the config. Returns the model, without weights."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    # Byte-level BPE, since transformers reads some families' tokenizers as that, whatever they say.
    specials = ["<end>", "<pad>", "<unk>", "<system>", "<user>", "<assistant>"]
    merges = [("Ġ", letter) for letter in ascii_lowercase] + [(f"Ġ{word[1]}", word[2]) for word in WORDS]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    named = {"eos_token": "<end>", "pad_token": "<pad>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **named).save_pretrained(folder)

    config = AutoConfig.for_model(**SHAPES[name], bos_token_id=None, eos_token_id=0, pad_token_id=1, dtype="bfloat16")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    return skeleton


def _stored(skeleton: Any) -> dict[str, Any]:
    is_tied = skeleton.config.tie_word_embeddings
    return {key: tensor for key, tensor in skeleton.state_dict().items() if not (is_tied and key == "lm_head.weight")}


def write_for_text(name: str, folder: Path) -> str:
    """In 16 bits, with SmolLM2's tokenizer, to train on real data."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[name], eos_token_id=tokenizer.eos_token_id, pad_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def write_hollow(name: str, folder: Path, fp8: bool = False) -> None:
    skeleton, tensors = _write_description(name, folder), {}
    for key, parameter in _stored(skeleton).items():
        tensors[key] = "BF16", 2, parameter.shape
        if fp8 and key.endswith("_proj.weight"):
            tensors[key] = "F8_E4M3", 1, parameter.shape
            tensors[f"{key}_scale_inv"] = "F32", 4, [size // 128 for size in parameter.shape]
        if skeleton.config.model_type == "gpt_oss" and parameter.dim() == 3:
            count, width, rows = tensors.pop(key)[2]
            tensors[f"{key}_blocks"] = "U8", 1, [count, rows, width // 32, 16]
            tensors[f"{key}_scales"] = "U8", 1, [count, rows, width // 32]
    if skeleton.config.model_type == "gpt_oss":
        skeleton.config.quantization_config = {"quant_method": "mxfp4"}
    if fp8:
        skeleton.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    skeleton.config.save_pretrained(folder)
    header, size = {}, 0
    for key, (dtype, itemsize, shape) in tensors.items():
        start, size = size, size + itemsize * math.prod(shape)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)


def write(name: str, folder: Path) -> None:
    import torch
    from bitsandbytes.functional import quantize_4bit
    from safetensors.torch import save_file
    from transformers import BitsAndBytesConfig

    skeleton = _write_description(name, folder)
    device, places = "cuda" if torch.cuda.is_available() else "cpu", {}
    torch.manual_seed(0)
    for key, parameter in _stored(skeleton).items():
        weight = torch.randn(parameter.shape, device=device, dtype=torch.bfloat16) * 0.02 + (parameter.dim() == 1)
        tensors = {key: weight}
        if type(skeleton.get_submodule(key.rpartition(".")[0])) is torch.nn.Linear and "lm_head" not in key:
            tensors[key], state = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
            tensors |= {f"{key}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        save_file(tensors, folder / f"{key}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"{key}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    four_bit["bnb_4bit_compute_dtype"] = "bfloat16" if device == "cuda" else "float32"
    skeleton.config.quantization_config = BitsAndBytesConfig(load_in_4bit=True, **four_bit).to_dict()
    skeleton.config.save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
