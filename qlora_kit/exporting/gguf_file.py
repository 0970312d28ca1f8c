"""One GGUF file for llama.cpp."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
from torch import Tensor

from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.exporting.gguf_families import FAMILIES, Family
from qlora_kit.exporting.gguf_vocabulary import CONVERTER, add_vocabulary
from qlora_kit.exporting.merge import Merged
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_of

PIECE = 2**24  # elements of a tensor that are in float32 at a time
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
    base, decoder = model.base, decoder_of(model.base.skeleton)
    config, family = base.text_config, FAMILIES.get(base.text_config.model_type)
    if not family or family.activation not in (vars(config).get("hidden_act"), vars(config).get("hidden_activation")):
        raise UserError(f"GGUF export covers {', '.join(FAMILIES)}, not {config.model_type}. {CONVERTER}")
    writer = gguf.GGUFWriter(path, family.architecture)
    writer.add_name(Path(provenance.base).name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, base, family, merged.vocabulary)
    made = {name: tensor for add in family.settings for name, tensor in (add(writer, decoder) or {}).items()}
    add_vocabulary(writer, model.chat, merged.vocabulary, provenance, family.architecture)

    # The table of tensors comes before their data, which waits on disk beside the file and not in memory.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        writer.use_temp_file = True
        for name, tensor in chain(made.items(), _tensors(merged, family)):
            is_exact = tensor.dim() == 1 or "conv1d" in name or "ffn_gate_inp" in name  # the last is a router
            stored_as = gguf.GGMLQuantizationType["F32" if is_exact else "BF16" if tensor.shape[-1] % 32 else kind]
            pieces = [tensor] if is_exact else tensor.split(max(1, PIECE // tensor[0].numel()))
            data = np.concatenate([gguf.quants.quantize(piece.float().numpy(), stored_as) for piece in pieces])
            writer.add_tensor(name, data, raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _tensors(merged: Merged, family: Family) -> Iterator[tuple[str, Tensor]]:
    """The language model's, under llama.cpp's names."""
    base = merged.base
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names = gguf.get_tensor_name_map(architecture, base.text_config.num_hidden_layers)
    decoder, head = (base.name_of(m) for m in (decoder_of(base.skeleton), base.skeleton.get_output_embeddings()))
    keys = [key for key in merged.keys if merged.is_trained_with(key) and key not in merged.stack_of_key]
    for key, tensor in merged.tensors(progress("Merging", "tensors", keys)):
        own = merged.names.get(key, key).replace(decoder, "model", 1).replace(head, "lm_head", 1)
        own = own.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        own = own.replace("block_sparse_moe.router.weight", "block_sparse_moe.gate.weight")
        name = names.get_name(own, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise UserError(f"GGUF has no place for the tensor {key}. {CONVERTER}")
        for change in family.changes:
            tensor = change(name, tensor.float() if tensor.dim() == 1 else tensor, base.text_config)
        yield name, tensor[0] if "ffn_gate_inp_shexp" in name else tensor
    for stack in progress("Merging", "stacks of experts", merged.files) if merged.files else ():
        layer, whole = re.findall(r"\d+", stack)[-1], merged.stack(stack)
        parts = ("down",) if stack.endswith("down_proj") else ("gate", "up")
        for part, tensor in zip(parts, whole.chunk(len(parts), 1), strict=True):
            yield f"blk.{layer}.ffn_{part}_exps.weight", tensor


def _add_shape(writer: gguf.GGUFWriter, base: Base, family: Family, vocabulary: int) -> None:
    config, context = base.text_config, base.context
    if not family.architecture.startswith("gemma"):  # llama.cpp has no sliding window for the others
        context = min(context, getattr(config, "sliding_window", None) or context)
    writer.add_context_length(context)
    writer.add_vocab_size(vocabulary)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
