"""A checkpoint of a real model's shape, in NF4, with random weights: `python shapes.py NAME FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any


def _shape(
    kind: str, layers: int, width: int, inner: int, heads: int, key_heads: int, words: int, tied: bool
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}
    return {"model_type": kind, **sizes, **attention, "tie_word_embeddings": tied, "max_position_embeddings": 131072}


SHAPES = {
    "tiny": _shape("qwen3", 2, 128, 256, 2, 1, 1024, True),
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, 151936, True),
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, 16, 8, 151936, True),
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, 151936, False),
    "Llama-3.1-8B": _shape("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "LLaMA-65B": _shape("llama", 80, 8192, 22016, 64, 64, 32000, False),
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write(name: str, folder: Path) -> None:
    import torch
    from bitsandbytes.functional import quantize_4bit
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

    specials = ["<end>", "<pad>", "<unk>", "<system>", "<user>", "<assistant>"]
    words = [*specials, *(f"w{number}" for number in range(len(specials), 1000))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(specials)
    named = {"eos_token": "<end>", "pad_token": "<pad>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **named).save_pretrained(folder)

    config = AutoConfig.for_model(**SHAPES[name], bos_token_id=None, eos_token_id=0, pad_token_id=1, dtype="bfloat16")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    device, places = "cuda" if torch.cuda.is_available() else "cpu", {}
    torch.manual_seed(0)
    for key, parameter in skeleton.named_parameters():
        weight = torch.randn(parameter.shape, device=device, dtype=torch.bfloat16) * 0.02 + (parameter.dim() == 1)
        tensors = {key: weight}
        if key.endswith("_proj.weight"):
            tensors[key], state = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
            tensors |= {f"{key}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        save_file(tensors, folder / f"{key}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"{key}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    four_bit["bnb_4bit_compute_dtype"] = "bfloat16" if device == "cuda" else "float32"
    config.architectures = [type(skeleton).__name__]
    config.quantization_config = BitsAndBytesConfig(load_in_4bit=True, **four_bit).to_dict()
    config.save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
