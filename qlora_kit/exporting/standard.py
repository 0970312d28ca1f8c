"""A transformers model folder, in 16 bits or as compressed-tensors FP8."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from qlora_kit.errors import UserError
from qlora_kit.exporting.merge import Merged
from qlora_kit.loaded import Stored

SMALLEST_SHARD = 2**27
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # of models that also take images


def write_standard(
    folder: Path, model: Stored, merged: Merged, tensors: Iterable[tuple[str, Tensor]], fp8: bool
) -> None:
    repo, config = model.base.repo, model.base.repo.json("config.json")
    for stale in ("quantization_config", "compression_config", "_name_or_path"):
        config.pop(stale, None)
    text = config.get("text_config", config)
    for part in (config, text):
        part["dtype"] = part["torch_dtype"] = str(merged.dtype).removeprefix("torch.")
    text["vocab_size"] = merged.vocabulary
    if fp8:
        tensors, config["quantization_config"] = _as_fp8(merged, tensors)
    # A shard is held in memory until it is written, so its size follows the model's width and not its depth.
    largest = max(parameter.numel() for parameter in model.base.skeleton.parameters())
    _write_shards(folder, tensors, max(SMALLEST_SHARD, 2 * largest))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in PROCESSOR_FILES if "text_config" in config else ():
        if source := repo.file(name):
            (folder / name).write_bytes(source.read_bytes())


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(t.nbytes for t in pending.values()) + tensor.nbytes > shard_bytes:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(index)).rename(folder / file)
    if len(files) > 1:
        places = {name: file for names, file in zip(shards, files, strict=True) for name in names}
        index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index_text)


def _as_fp8(
    merged: Merged, tensors: Iterable[tuple[str, Tensor]]
) -> tuple[Iterator[tuple[str, Tensor]], dict[str, Any]]:
    """A scale for each output channel, and activations scaled token by token at inference: it needs no calibration."""
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    base = merged.base
    if any(type(m) is not nn.Linear for m in base.linears.values()) or any(
        p.dim() > 2 for p in base.skeleton.parameters()
    ):
        raise UserError(
            "FP8 export is for models made of plain linear layers. Export `merged`, and use llm-compressor."
        )
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    scheme.format = "float-quantized"
    ignore = [name for name, m in base.skeleton.named_modules() if type(m) is nn.Linear and name not in base.linears]
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, ignore=ignore, quantization_status="compressed"
    )

    def converted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if merged.layers.get(name, ("",))[0] in base.linears:
                scale = calculate_qparams(tensor.amin(1, True), tensor.amax(1, True), scheme.weights)[0]
                yield f"{name}_scale", scale
                tensor = quantize(tensor.float(), scale.float(), None, scheme.weights, torch.float8_e4m3fn)
            yield name, tensor

    return converted(), config.model_dump(mode="json")
