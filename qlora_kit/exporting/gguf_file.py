"""One GGUF file for llama.cpp."""

import shutil
import subprocess
import tempfile
from itertools import chain
from pathlib import Path

import gguf
import torch
from torch import Tensor

from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.exporting.gguf_vocabulary import CONVERTER, add_vocabulary
from qlora_kit.exporting.merge import Merged
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
OWN_TYPES = ("BF16", "Q8_0")
K_QUANTS = ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K")


def write_gguf(path: Path, model: ModelSource, merged: Merged, provenance: Provenance, kind: str) -> None:
    if kind in OWN_TYPES:
        return _write(path, model, merged, provenance, kind)
    if kind not in K_QUANTS:
        raise UserError(f"--gguf-type is one of {', '.join(OWN_TYPES + K_QUANTS)}; got {kind}.")
    if not shutil.which("llama-quantize"):
        raise UserError(
            f"{kind} needs llama.cpp's llama-quantize on the PATH. Without it, use {' or '.join(OWN_TYPES)}."
        )
    full = path.with_name(f"{path.name}.bf16")
    try:
        _write(full, model, merged, provenance, "BF16")
        done = subprocess.run(
            ["llama-quantize", full.resolve(), path.resolve(), kind], capture_output=True, errors="replace"
        )
    finally:
        full.unlink(missing_ok=True)
    if done.returncode:
        raise UserError(f"llama-quantize failed: {done.stderr[-500:]}")


def _write(path: Path, model: ModelSource, merged: Merged, provenance: Provenance, kind: str) -> None:
    config = model.base.skeleton.config
    architecture = ARCHITECTURES.get(config.model_type)
    if not architecture or config.hidden_act != "silu":
        raise UserError(f"GGUF export covers {', '.join(ARCHITECTURES)}, not {config.model_type}. {CONVERTER}")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(provenance.base).name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model, merged.vocabulary)
    add_vocabulary(writer, model.chat, merged.vocabulary, provenance)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    heads = (
        {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads} if architecture == "llama" else {}
    )

    # The table of tensors comes before their data, which waits on disk beside the file and not in memory.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        writer.use_temp_file = True
        for key, tensor in chain(_rope_factors(model), merged.tensors(progress("Merging", "tensors", merged.keys))):
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise UserError(f"GGUF has no place for the tensor {key}. {CONVERTER}")
            if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs; transformers, two halves
                tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            stored_as = gguf.GGMLQuantizationType[
                "F32" if tensor.dim() == 1 else "BF16" if tensor.shape[1] % 32 else kind
            ]
            writer.add_tensor(name, gguf.quants.quantize(tensor.float().numpy(), stored_as), raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, model: ModelSource, vocabulary: int) -> None:
    config = model.base.skeleton.config
    width, rope = model.base.skeleton.model.layers[0].self_attn.head_dim, config.rope_parameters
    writer.add_vocab_size(vocabulary)
    writer.add_block_count(config.num_hidden_layers)
    # llama.cpp has no sliding window for these families, so it gives the model's answers only within one.
    writer.add_context_length(min(model.base.context, getattr(config, "sliding_window", None) or 2**31))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn") and rope.keys() <= _PLAIN_ROPE:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", model.base.context))
    elif rope["rope_type"] not in ("default", "llama3"):
        raise UserError(f"GGUF export doesn't cover this model's RoPE scaling ({rope['rope_type']}). {CONVERTER}")


_PLAIN_ROPE = {"type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings"}


def _rope_factors(model: ModelSource) -> list[tuple[str, Tensor]]:
    """Llama 3's scaling, as what each plain frequency is divided by."""
    config = model.base.skeleton.config
    if config.rope_parameters["rope_type"] != "llama3":
        return []
    scaled = type(model.base.skeleton.model.rotary_emb)(config).inv_freq
    return [
        (
            "rope_freqs.weight",
            config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled,
        )
    ]
