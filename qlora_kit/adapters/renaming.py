"""An adapter that was made on a multimodal checkpoint's text-only class, under the names of its own class."""

import re
from typing import Any

from peft import LoraConfig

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
        config.target_modules = targets_pattern(
            base, [re.sub(rf"^{PREFIX}|\.lora_.*", "", key) for key in renamed if ".lora_" in key]
        )
        for setting in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
            if isinstance(by_module := getattr(config, setting), dict):
                setattr(config, setting, {own_name(base, name): value for name, value in by_module.items()})
    return renamed


def targets_pattern(base: Base, layers: list[str]) -> list[str] | str:
    """PEFT's `target_modules` for just those layers. A tower often has layers with the same last names."""
    leaves, chosen = sorted({name.rpartition(".")[2] for name in layers}), set(layers)
    alike = {name for name, _ in base.skeleton.named_modules() if name.rpartition(".")[2] in leaves}
    if alike == chosen:
        return leaves
    decoder = base.name_of(decoder_of(base.skeleton))
    pattern = rf"{re.escape(decoder)}\..*\.({'|'.join(leaves)})"
    if {name for name in alike if re.fullmatch(pattern, name)} == chosen:
        return pattern
    return "|".join(map(re.escape, sorted(chosen)))  # PEFT would shorten a list of them, and might then match others
