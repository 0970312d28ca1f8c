"""A GGUF file's config and tokenizer, as the files that transformers would have.

A setting that was misread would give a wrong model without a word. So the config is checked by writing it as an export
would: the file must have no setting or tensor that comes out otherwise, or that is left over.
"""

import json
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.integrations.gguf import read_gguf_metadata

from qlora_kit import atomic
from qlora_kit.errors import UserError
from qlora_kit.hub import PROVENANCE, in_cache
from qlora_kit.weights.gguf.configs import read_config
from qlora_kit.weights.gguf.layout import Layout
from qlora_kit.weights.gguf.reader import TABLE
from qlora_kit.weights.gguf.stored import Stored, table_of
from qlora_kit.weights.gguf.tokenizer import read_tokenizer

# What the config has from the start, or has no use for.
SETTLED = (
    r"context_length|vocab_size|block_count|embedding_length|attention\.(head_count|layer_norm_rms_epsilon)"
    r"|nextn_predict_layers|rope\.scaling\.finetuned"
)


def describe(path: Path) -> Path:
    """The folder, in the cache."""
    code, status = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))), path.stat()
    key = xxhash.xxh3_128_hexdigest(code + repr((path.resolve(), status.st_size, status.st_ctime_ns)).encode())
    folder = in_cache(f"gguf-{key}")
    if not (folder / TABLE).exists():
        try:
            metadata = read_gguf_metadata(str(path), ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"))[0]
            table = table_of(path)
        except (ValueError, IndexError, struct.error) as error:
            raise UserError(f"{path} is damaged, incomplete, or no GGUF file: {error}") from None
        try:
            _write(folder, path, metadata, table)
        except (UserError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(" Export `merged`")[0]
            raise UserError(f"Can't read {path}: {reason}. Use the model's safetensors checkpoint.") from None
    return folder


def _write(folder: Path, path: Path, metadata: dict[str, Any], table: dict[str, Stored]) -> None:
    if metadata.get("split.count", 1) > 1:
        raise UserError("it is one of several parts, which `llama-gguf-split --merge` joins")
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): v for key, v in metadata.items() if key.startswith(f"{architecture}.")}
    made = {name: stored.read(path).view(np.float32) for name, stored in table.items() if name == "rope_freqs.weight"}
    config = AutoConfig.for_model(**read_config(architecture, own, table, made))
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    _check(skeleton, own, table, made)
    tokenizer = read_tokenizer(metadata)
    ends = [metadata[key] for end in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{end}_token_id") in metadata]
    config.architectures = [type(skeleton).__name__]
    with atomic.staged(folder) as stage:
        for part in (config, tokenizer, GenerationConfig(eos_token_id=ends)):
            part.save_pretrained(stage)
        (stage / TABLE).write_text(json.dumps(table))
        if PROVENANCE in metadata:
            (stage / PROVENANCE).write_text(metadata[PROVENANCE], "utf-8")


def _check(skeleton: torch.nn.Module, own: dict[str, Any], table: dict[str, Stored], made: dict[str, Any]) -> None:
    layout = Layout(skeleton)
    writer = gguf.GGUFWriter(None, layout.family.architecture)
    expected_tensors = layout.family.add_settings(writer, layout.decoder)
    expected = {key.partition(".")[2]: entry.value for key, entry in writer.kv_data[0].items()}
    for key, value in own.items():
        is_unset = key not in expected and value in (0, "none")
        if not (re.fullmatch(SETTLED, key) or is_unset or _are_alike(value, expected.get(key))):
            raise UserError(f"its setting {key}={value} is one that qlora-kit can't follow")
    if not _are_alike(made.get("rope_freqs.weight", 1), np.asarray(expected_tensors.get("rope_freqs.weight", 1))):
        raise UserError("its RoPE frequencies are ones that qlora-kit can't follow")
    placed = {name for parameter in skeleton.state_dict() for name in layout.names(parameter)} | made.keys()
    for name in table.keys() - placed:
        # Layers past the last predict further tokens. One that shares keys has no use for its own.
        layer = re.match(r"blk\.(\d+)\.", name)
        is_spare = layer and int(layer[1]) >= layout.config.num_hidden_layers
        if not (is_spare or (own.get("attention.shared_kv_layers") and re.search(r"attn_[kv][._]", name))):
            raise UserError(f"it has a tensor that the model doesn't use, {name}")


def _are_alike(value: Any, expected: Any) -> bool:
    if isinstance(value, str) or isinstance(expected, str | None):
        return bool(value == expected)
    return np.size(value) in (1, np.size(expected)) and bool(np.allclose(value, expected, rtol=1e-4, atol=0))
