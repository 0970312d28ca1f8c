"""Which layers get an adapter."""

from collections.abc import Sequence

from torch import nn

from qlora_kit.errors import UserError
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_layers

# These hand their output projection's weight to a kernel, around any adapter, and PEFT refuses to adapt it.
MAMBA_MODELS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def targeted_layers(base: Base, wanted: Sequence[str]) -> dict[str, nn.Module]:
    """The skeleton's layers that get an adapter. A name that matches none is an error, where PEFT would skip it."""
    stack = decoder_layers(base.skeleton)[0]
    modules = dict(base.skeleton.named_modules())
    inside = [name for name in base.linears if name.startswith(f"{stack}.")]
    ends = (base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings())
    choices = inside + [name for name, module in modules.items() if module in ends]
    chosen = []
    for word in wanted:
        if word == "all-linear":
            chosen += [name for name in inside if name.rpartition(".")[2] not in _unadaptable(base)]
        elif matches := [name for name in choices if f".{name}".endswith(f".{word}")]:
            chosen += matches
        else:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in choices))
            raise UserError(f"lora.target_modules: the model has no layer named '{word}'. It has: {known}.")
    if not chosen:
        raise UserError(f"'{base.repo.name}' has no plain linear layers to put adapters on.")
    if base.is_tied and any(modules[name] in ends for name in chosen):
        raise UserError(
            "lora.target_modules: this model's head and embeddings are one tensor, so an adapter on either could "
            "not be merged. To train the rows of new tokens, list them in data.added_tokens."
        )
    return {name: modules[name] for name in chosen}


def _unadaptable(base: Base) -> tuple[str, ...]:
    if base.text_config.model_type in MAMBA_MODELS:
        return ("out_proj",)
    # In an MoE, PEFT takes these names to mean the routed experts' tensors as well.
    return ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3") if base.has_experts else ()
