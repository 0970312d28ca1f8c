"""All that goes beside a model's weights, so that other programs use it as it was trained."""

import json
import shutil
from pathlib import Path, PureWindowsPath

from transformers import GenerationConfig

from qlora_kit.data.chat import ChatFormat
from qlora_kit.hub import without_own_paths
from qlora_kit.runs.card import model_card
from qlora_kit.runs.provenance import TEMPLATE, Provenance
from qlora_kit.weights.base import Base


def write_beside_weights(folder: Path, base: Base, chat: ChatFormat, provenance: Provenance) -> None:
    _write_tokenizer(folder, chat)
    if source := base.repo.file("tokenizer.model"):  # llama.cpp's converter reads it
        shutil.copyfile(source, folder / "tokenizer.model")
    (folder / TEMPLATE).write_text(chat.portable_template(provenance.system, provenance.needs_repairs), "utf-8")
    defaults = {key: value for key, value in base.repo.json("generation_config.json").items() if key[:1] != "_"}
    generation = GenerationConfig(**defaults | {"eos_token_id": chat.stop_ids})
    (folder / "generation_config.json").write_text(generation.to_json_string(), "utf-8")
    (folder / "README.md").write_text(model_card(folder, base, without_paths(provenance)), "utf-8")
    provenance.write(folder, with_checksums=(folder / "adapter_config.json").exists())


def without_paths(provenance: Provenance) -> Provenance:
    """For what may be published. A base that is a folder goes by its last name."""
    if provenance.revision:
        return provenance
    return provenance.model_copy(update={"base": PureWindowsPath(provenance.base).name})  # it takes either slash


def _write_tokenizer(folder: Path, chat: ChatFormat) -> None:
    """In the terms that transformers 4 and 5 both read, and in which both take tokenizer.json as it is."""
    tokenizer = chat.tokenizer
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    saved = json.loads(path.read_bytes())
    settings = without_own_paths(saved)
    for key in ("backend", "is_local", "local_files_only", "model_specific_special_tokens"):
        settings.pop(key, None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := saved.get("model_specific_special_tokens"):
        settings["extra_special_tokens"] = named
    if "auto_map" not in settings:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings["added_tokens_decoder"] = {
        id_: token.__getstate__() for id_, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False), "utf-8")
