"""A transformers model folder, in 16 bits or as compressed-tensors FP8; or a PEFT adapter's."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn

from qlora_kit.adapters.attaching import WEIGHTS, read_config, read_weights
from qlora_kit.adapters.renaming import with_own_names
from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.exporting.merge import Merged
from qlora_kit.hub import Repo
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base

SMALLEST_SHARD = 2**27
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

Conversion = Callable[[Iterable[tuple[str, Tensor]]], Iterator[tuple[str, Tensor]]]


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
        convert, config["quantization_config"] = _as_fp8(merged)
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


def _as_fp8(merged: Merged) -> tuple[Conversion, dict[str, Any]]:
    """A scale for each output channel, and activations scaled token by token at inference: it needs no calibration."""
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    base = merged.base
    if any(type(module) is not nn.Linear for module in base.linears.values()):
        raise UserError(
            "FP8 export is for models made of plain linear layers. Export `merged`, and use llm-compressor."
        )
    layers = {name for name in merged.layers.values() if name in base.linears}
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    scheme.format = "float-quantized"
    ignore = [name for name, m in base.skeleton.named_modules() if isinstance(m, nn.Linear) and name not in layers]
    # Servers match these against the checkpoint's names. Experts are linear layers to them, and stay in 16 bits.
    ignore += [
        key.removesuffix(".weight")
        for key, layer in merged.layers.items()
        if layer in ignore and key != f"{layer}.weight"
    ]
    ignore += [r"re:.*\.experts(\..*)?$"] if base.has_experts else []
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, ignore=ignore, quantization_status="compressed"
    )

    def converted(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if merged.layers.get(name) in layers:
                scale = calculate_qparams(tensor.amin(1, True), tensor.amax(1, True), scheme.weights)[0]
                yield f"{name}_scale", scale
                tensor = quantize(tensor.float(), scale.float(), None, scheme.weights, torch.float8_e4m3fn)
            yield name, tensor

    return converted, config.model_dump(mode="json")
