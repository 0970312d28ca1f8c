"""One GGUF file for llama.cpp."""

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
from qlora_kit.exporting.gguf_blocks import encode
from qlora_kit.exporting.gguf_vocabulary import add_vocabulary
from qlora_kit.exporting.merge import Merged
from qlora_kit.hub import PROVENANCE
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base
from qlora_kit.weights.gguf.families import Family
from qlora_kit.weights.gguf.layout import Layout
from qlora_kit.weights.gguf.stored import Kind

PIECE = 2**24  # elements of a tensor that are in float32 at a time
OWN_TYPES = ("BF16", "Q8_0", "Q4_0")
K_QUANTS = ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K")


def write_gguf(path: Path, model: ModelSource, merged: Merged, provenance: Provenance, kind: str) -> None:
    if kind in OWN_TYPES:
        return _write(path, model, merged, provenance, kind)
    if kind not in K_QUANTS:
        raise UserError(f"--gguf-type is one of {', '.join(OWN_TYPES + K_QUANTS)}; got {kind}.")
    if not shutil.which("llama-quantize"):
        raise UserError(
            f"{kind} needs llama.cpp's llama-quantize on the PATH. Without it, use one of {', '.join(OWN_TYPES)}."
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
    base, layout = model.base, Layout(model.base.skeleton)
    family, head = layout.family, "token_embd.weight" if base.is_tied and not merged.is_untied else "output.weight"
    writer = gguf.GGUFWriter(path, family.architecture)
    writer.add_name(Path(provenance.base).name)
    writer.add_string(PROVENANCE, provenance.as_json(checksums={}))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, base, family, merged.vocabulary)
    made = family.add_settings(writer, layout.decoder)
    add_vocabulary(writer, model.chat, merged.vocabulary, provenance, family.architecture)

    # The table of tensors comes before their data, which waits on disk beside the file and not in memory.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        writer.use_temp_file = True
        for name, tensor in chain(made.items(), _tensors(merged, layout)):
            stored_as = _type_of(name, tensor, kind, head)
            pieces = [tensor] if stored_as == Kind.F32 else tensor.split(max(1, PIECE // tensor[0].numel()))
            data = np.concatenate([encode(piece.float().numpy(), stored_as) for piece in pieces])
            writer.add_tensor(name, data, raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _type_of(name: str, tensor: Tensor, kind: str, head: str) -> Kind:
    if tensor.dim() == 1 or "conv1d" in name or "ffn_gate_inp" in name:  # the last is a router
        return Kind.F32
    if tensor.shape[-1] % 32:
        return Kind.BF16
    if kind == "Q4_0" and name == head:  # as llama-quantize has it
        return Kind.Q8_0 if tensor.shape[-1] % 256 else Kind.Q6_K
    return Kind[kind]


def _tensors(merged: Merged, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """The language model's, under llama.cpp's names."""
    keys = [key for key in merged.keys if merged.is_trained_with(key) and key not in merged.stack_of_key]
    for key, tensor in merged.tensors(progress("Merging", "tensors", keys)):
        (name,) = layout.names(merged.names.get(key, key))
        yield name, layout.to_file(name, tensor)
    for stack in progress("Merging", "stacks of experts", merged.files) if merged.files else ():
        names = layout.names(stack)
        yield from zip(names, merged.stack(stack).chunk(len(names), 1), strict=True)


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
