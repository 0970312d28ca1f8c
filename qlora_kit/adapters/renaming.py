"""An adapter that was made on a multimodal checkpoint's text-only class, under the names of its own class."""

__lazy_modules__ = ["peft"]

import re
from typing import Any

from peft import LoraConfig

from qlora_kit.adapters.targets import STACKS
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_of

PREFIX = "base_model.model."  # of the keys in PEFT's files


def own_name(base: Base, name: str) -> str:
    """Of a module or a tensor, with or without PEFT's prefix."""
    if not base.towers:
        return name
    prefix = PREFIX if name.startswith(PREFIX) else ""
    decoder = decoder_of(base.skeleton)
    first, second, *_ = *name.removeprefix(prefix).split("."), ""
    if first == "model" and second in dict(decoder.named_children()):
        return prefix + base.name_of(decoder) + name.removeprefix(f"{prefix}model")
    if first == "lm_head":
        return prefix + base.name_of(base.skeleton.get_output_embeddings()) + name.removeprefix(f"{prefix}lm_head")
    return name


def with_own_names(base: Base, config: LoraConfig, weights: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights, and changes the config."""
    renamed = {own_name(base, key): tensor for key, tensor in weights.items()}
    if renamed.keys() != weights.keys():
        adapted = [re.sub(rf"^{PREFIX}|(\.base_layer)*\.lora_.*", "", key) for key in renamed if ".lora_" in key]
        vars(config).update(targets_of(base, [name for name in adapted if name not in base.experts]))
        if config.target_parameters:
            config.target_parameters = [own_name(base, name) for name in config.target_parameters]
        for setting in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
            if isinstance(by_module := getattr(config, setting), dict):
                setattr(config, setting, {own_name(base, name): value for name, value in by_module.items()})
    return renamed


def targets_of(base: Base, layers: list[str]) -> dict[str, Any]:
    """PEFT's settings for just those layers."""
    return _beside_experts(base, layers) if base.stacks else {"target_modules": _pattern(base, layers)}


def _beside_experts(base: Base, layers: list[str]) -> dict[str, Any]:
    """PEFT takes a bare `up_proj`, or a pattern, to mean the experts' too, and at ranks of its own. So an MLP's layers
    go by their last two names."""
    short = [".".join(name.split(".")[-2 if name.rpartition(".")[2] in STACKS else -1 :]) for name in layers]
    endings = tuple(f".{name}" for name in set(short))
    others = {name for name, _ in base.skeleton.named_modules() if f".{name}".endswith(endings)} - set(layers)
    towers = [tower for tower in base.towers if any(name.startswith(f"{tower}.") for name in others)]
    excluded = [rf"{re.escape(tower)}\..*" for tower in towers] + sorted(map(re.escape, filter(base.is_text, others)))
    return {"target_modules": sorted(set(short)), "exclude_modules": "|".join(excluded) or None}


def _pattern(base: Base, layers: list[str]) -> list[str] | str:
    """A tower often has layers with the same last names."""
    leaves, chosen = sorted({name.rpartition(".")[2] for name in layers}), set(layers)
    alike = {name for name, _ in base.skeleton.named_modules() if name.rpartition(".")[2] in leaves}
    if alike == chosen:
        return leaves
    decoder = base.name_of(decoder_of(base.skeleton))
    pattern = rf"{re.escape(decoder)}\..*\.({'|'.join(leaves)})"
    if {name for name in alike if re.fullmatch(pattern, name)} == chosen:
        return pattern
    return "|".join(map(re.escape, sorted(chosen)))  # PEFT would shorten a list of them, and might then match others
