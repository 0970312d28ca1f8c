"""A transformers model folder, in 16 bits or as compressed-tensors FP8; or a PEFT adapter's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from qlora_kit.adapters.attaching import WEIGHTS, read_config, read_weights
from qlora_kit.adapters.renaming import with_own_names
from qlora_kit.console import progress
from qlora_kit.exporting.compressed import as_fp8
from qlora_kit.exporting.merge import Merged
from qlora_kit.hub import Repo, without_own_paths
from qlora_kit.models import ModelSource
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base
from qlora_kit.weights.calibrated import share_codes
from qlora_kit.weights.shards import Shards

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def write_standard(folder: Path, model: ModelSource, merged: Merged, fp8: bool) -> None:
    convert, settings = as_fp8(merged) if fp8 else (iter, None)
    shards = Shards(folder)
    for key in progress("Merging", "tensors", merged.keys):
        shards.add(dict(convert(merged.tensors([key]))))
    shards.finish()
    write_config(folder, model, merged, settings)


def write_config(folder: Path, model: ModelSource, merged: Merged, quantization: dict[str, Any] | None) -> None:
    repo, config = model.base.repo, without_own_paths(model.base.repo.json("config.json"))
    for stale in ("quantization_config", "compression_config"):
        config.pop(stale, None)
    text = config.get("text_config", config)
    for part in (config, text):
        part["dtype"] = part["torch_dtype"] = str(merged.dtype).removeprefix("torch.")
        if merged.is_untied:
            part["tie_word_embeddings"] = False
    text["vocab_size"] = merged.vocabulary
    if quantization:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in PROCESSOR_FILES if model.base.towers else ():
        if source := repo.file(name):
            (folder / name).write_bytes(source.read_bytes())


def write_adapter(folder: Path, base: Base, adapter: Repo, provenance: Provenance) -> None:
    origin = {"base_model_name_or_path": provenance.base, "revision": provenance.revision}
    config = read_config(adapter)
    save_file(with_own_names(base, config, read_weights(adapter)), folder / WEIGHTS, {"format": "pt"})
    replace(config, **origin).save_pretrained(folder)
    if base.calibrated:
        share_codes(base.calibrated.folder, folder)
