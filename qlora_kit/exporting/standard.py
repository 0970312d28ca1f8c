"""A transformers model folder, in 16 bits or as compressed-tensors FP8; or a PEFT adapter's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from qlora_kit.adapters.attaching import WEIGHTS, read_config, read_weights
from qlora_kit.adapters.renaming import with_own_names
from qlora_kit.console import progress
from qlora_kit.exporting.compressed import Conversion, as_fp8
from qlora_kit.exporting.merge import Merged
from qlora_kit.hub import Repo
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base

SMALLEST_SHARD = 2**27
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def write_standard(folder: Path, model: ModelSource, merged: Merged, fp8: bool) -> None:
    repo, config = model.base.repo, _without_paths(model.base.repo.json("config.json"))
    for stale in ("quantization_config", "compression_config"):
        config.pop(stale, None)
    text = config.get("text_config", config)
    for part in (config, text):
        part["dtype"] = part["torch_dtype"] = str(merged.dtype).removeprefix("torch.")
        if merged.is_untied:
            part["tie_word_embeddings"] = False
    text["vocab_size"] = merged.vocabulary
    convert: Conversion = iter
    if fp8:
        convert, config["quantization_config"] = as_fp8(merged)
    _write_shards(folder, merged, convert)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in PROCESSOR_FILES if model.base.towers else ():
        if source := repo.file(name):
            (folder / name).write_bytes(source.read_bytes())


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.endswith("name_or_path")}
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


def write_adapter(folder: Path, base: Base, adapter: Repo, provenance: Provenance) -> None:
    origin = {"base_model_name_or_path": provenance.base, "revision": provenance.revision}
    config = read_config(adapter)
    save_file(with_own_names(base, config, read_weights(adapter)), folder / WEIGHTS, {"format": "pt"})
    replace(config, **origin).save_pretrained(folder)


def _write_shards(folder: Path, merged: Merged, convert: Conversion) -> None:
    """A shard is held in memory until it is written, so its size follows the model's width and not its depth."""
    sizes = {key: merged.size(key) for key in merged.keys}
    layout = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max(SMALLEST_SHARD, *sizes.values()),
    )
    places: dict[str, str] = {}
    total = 0
    for file, keys in progress("Merging", "shards", layout.filename_to_tensors.items()):
        tensors = dict(convert(merged.tensors(keys)))
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if layout.is_sharded:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
