"""Which layers get an adapter."""

from collections.abc import Sequence

from torch import nn

from qlora_kit.config import Lora
from qlora_kit.errors import UserError
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_layers

# These hand their output projection's weight to a kernel, around any adapter, and PEFT refuses to adapt it.
MAMBA_MODELS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


# What users call an expert's matrices, and which of the two stacks that is.
STACKS = {"gate_up_proj": 0, "gate_proj": 0, "up_proj": 0, "w1": 0, "w3": 0, "down_proj": 1, "w2": 1}


def targeted_layers(base: Base, wanted: Sequence[str]) -> dict[str, nn.Module]:
    """The skeleton's layers that get an adapter. A name that matches none is an error, where PEFT would skip it."""
    stack = decoder_layers(base.skeleton)[0]
    modules = dict(base.skeleton.named_modules())
    inside = [name for name in base.linears if name.startswith(f"{stack}.")]
    ends = (base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings())
    choices = inside + [name for name, module in modules.items() if module in ends]
    chosen = []
    for word in wanted:
        matches = [name for name in choices if f".{name}".endswith(f".{word}")]
        if word == "all-linear":
            chosen += [name for name in inside if name.rpartition(".")[2] not in _unadaptable(base)]
        elif matches or targeted_stacks(base, [word]):
            chosen += matches
        else:
            names = [name.rpartition(".")[2] for name in choices] + ["experts"] * bool(base.stacks)
            known = ", ".join(dict.fromkeys(names))
            raise UserError(f"lora.target_modules: the model has no layer named '{word}'. It has: {known}.")
    if not chosen and not targeted_stacks(base, wanted):
        raise UserError(f"'{base.repo.name}' has no plain linear layers to put adapters on.")
    if base.is_tied and any(modules[name] in ends for name in chosen):
        raise UserError(
            "lora.target_modules: this model's head and embeddings are one tensor, so an adapter on either could "
            "not be merged. To train the rows of new tokens, list them in data.added_tokens."
        )
    return {name: modules[name] for name in chosen}


def targeted_stacks(base: Base, wanted: Sequence[str]) -> dict[str, nn.Parameter]:
    """The stacks of experts that get an adapter. An expert's gate and up are one matrix, so they share theirs."""
    chosen = {}
    for name, stack in base.stacks.items():
        module, _, part = name.rpartition(".")
        own = [module, *(f"{module}.{leaf}" for leaf, place in STACKS.items() if place == STACKS[part])]
        if any(word == "all-linear" or f".{each}".endswith(f".{word}") for word in wanted for each in own):
            chosen[name] = stack
    return chosen


def expert_rank(base: Base, lora: Lora) -> int:
    """By default a token meets about as much adapter in all its experts as it would in one dense MLP."""
    return lora.expert_r or max(1, lora.r // base.active_experts)


def _unadaptable(base: Base) -> tuple[str, ...]:
    if base.text_config.model_type in MAMBA_MODELS:
        return ("out_proj",)
    return ("gate", *STACKS.keys() - {"gate_up_proj"}) if base.has_experts and base.plain_experts else ()
