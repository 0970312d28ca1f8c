"""Which class a checkpoint is, and which parts of it read and write text."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM, PreTrainedModel
from transformers.models.auto import modeling_auto

from qlora_kit.errors import UserError
from qlora_kit.hub import Repo

AUTO_CLASSES = {
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def auto_class_of(config: Any) -> Any:
    """That which gives the class in the checkpoint's `architectures`, so that an adapter's keys fit there."""
    fitting = {auto: names[config.model_type] for auto, names in AUTO_CLASSES.items() if config.model_type in names}
    named = [auto for auto, name in fitting.items() if name in (config.architectures or ())]
    own_code = [auto for auto in AUTO_CLASSES if auto.__name__ in getattr(config, "auto_map", ())]
    if AutoModelForCausalLM in named:
        return AutoModelForCausalLM
    return next(iter([*named, *reversed(own_code), *fitting]), AutoModelForCausalLM)


def build_skeleton(repo: Repo, config: Any, auto_class: Any) -> nn.Module:
    """The model without weights."""
    refusal = f"'{repo.name}' is a {config.model_type} model, not a causal language model"
    if config.is_encoder_decoder or getattr(config.get_text_config(), "is_encoder_decoder", False):
        raise UserError(f"{refusal}: it has an encoder and a decoder.")
    try:
        with torch.device("meta"):
            skeleton = auto_class.from_config(config, trust_remote_code=repo.trust_remote_code)
    except ValueError as error:
        reason = "" if "Unrecognized configuration" in str(error) else f" that transformers can build: {error}"
        raise UserError(f"{refusal}{reason}.") from None
    except ImportError as error:
        raise UserError(f"'{repo.name}' needs another package. {' '.join(str(error).split())}") from None
    try:
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    except NotImplementedError:
        ends = None, None
    if not all(hasattr(end, "weight") for end in ends):
        raise UserError(f"{refusal}: it has no single table of tokens, or no head that predicts them.")
    return skeleton.to("meta")  # a few families make real, random parameters even so, which would pass for weights


def decoder_of(model: nn.Module) -> nn.Module:
    """The language model without its head."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    decoder = model if decoder is head else decoder  # a few families give their head that name
    while head in set(decoder.modules()):
        inner = [child for child in decoder.children() if any(isinstance(m, nn.ModuleList) for m in child.modules())]
        if not inner:
            break
        decoder = next((child for child in inner if model.get_input_embeddings() in set(child.modules())), inner[0])
    return decoder


def decoder_layers(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The model's stack of layers, and its name."""
    decoder = decoder_of(model)
    towers = {module for tower in _inner_towers(decoder) for module in tower.modules()}
    stacks = [module for module in decoder.modules() if isinstance(module, nn.ModuleList) and module not in towers]
    layers = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    return next(name for name, module in model.named_modules() if module is layers), layers


def towers_of(model: nn.Module) -> tuple[str, ...]:
    """The names of the modules that only images and sounds pass through."""
    decoder = decoder_of(model)
    towers = _inner_towers(decoder)
    if model.config.get_text_config() is not model.config:
        text = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}
        parents = [module for module in model.modules() if module not in text and text & set(module.modules())]
        towers += [child for parent in parents for child in parent.children() if not text & set(child.modules())]
    return tuple(name for name, module in model.named_modules() if module in towers)


def blank_towers(model: nn.Module, towers: tuple[str, ...], blank: torch.Tensor) -> None:
    """Their weights all become views of one number. They keep their shapes, so other trainers' adapters fit them."""
    for module in (module for tower in towers for module in model.get_submodule(tower).modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(blank.expand(parameter.shape), False))


def _inner_towers(decoder: nn.Module) -> list[nn.Module]:
    """A few families keep them inside the language model."""
    configs = [getattr(getattr(decoder, "config", None), name, None) for name in ("vision_config", "audio_config")]
    is_tower = [module for module in decoder.modules() if isinstance(module, PreTrainedModel)]
    return [module for module in is_tower if any(module.config is config for config in configs)]


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold a layer's experts, and let transformers' `ExpertsInterface` compute them."""
    return {name: module for name, module in model.named_modules() if "has_gate" in vars(module)}


def stack_names(experts: nn.Module) -> tuple[str, str]:
    """Of its two parameters that have a matrix for each expert."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_router(name: str, experts: Iterable[str]) -> bool:
    """Whether that layer helps to choose or weigh some of those experts, or the shared one beside them."""
    blocks = (f"{each.rpartition('.')[0]}." for each in experts)
    beside = (name.removeprefix(block).partition(".")[0] for block in blocks if name.startswith(block))
    return any(re.search(r"router|(^|expert_)gate$", child) for child in beside)
