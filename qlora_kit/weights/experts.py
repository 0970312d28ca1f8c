"""transformers' modules of experts, made to hold stored stacks and to call our routine."""

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from qlora_kit.kernels.experts import Experts, Stacked, mix
from qlora_kit.kernels.linear import Factors
from qlora_kit.weights.stacks import PlainStack, Stack
from qlora_kit.weights.structure import stack_names

IMPLEMENTATION = "qlora-kit"


def use_our_routine(experts: nn.Module) -> None:
    experts.config._experts_implementation = IMPLEMENTATION
    experts.stacks = {}  # those that are quantized


def has_our_routine(module: nn.Module) -> bool:
    return "stacks" in vars(module)


def keep_stack(experts: nn.Module, part: str, stack: Stack, blank: Tensor) -> None:
    """A quantized one's parameter is left a blank, from which PEFT reads the shape."""
    if isinstance(stack, PlainStack):
        weight = stack.weight
    else:
        experts.stacks[part], weight = stack, blank.expand(getattr(experts, part).shape)
    experts.register_parameter(part, nn.Parameter(weight, False))


def stack_of(experts: nn.Module, part: str) -> Stack:
    return experts.stacks.get(part) or PlainStack(getattr(experts, part))


def _forward(
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    factors: dict[str, Factors] | None = None,
) -> Tensor:
    """The other arguments are named as in transformers."""

    def stacked(part: str) -> Stacked:
        bias = getattr(module, f"{part}_bias") if module.has_bias else None
        return Stacked(stack_of(module, part).opened, module.is_transposed, bias, (factors or {}).get(part))

    up, down = stack_names(module)
    count, *matrix = getattr(module, up).shape
    activation = module._apply_gate if module.has_gate else module.act_fn
    experts = Experts(count, matrix[0] * matrix[1], stacked(up), activation, stacked(down))
    if not getattr(module, "has_post_expert_norm", False):
        return mix(hidden_states, top_k_index, top_k_weights, experts)
    # Each expert's result is normed before it is weighed, so each choice goes as a token of its own.
    choices, repeated = top_k_index.reshape(-1, 1), hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    results = module._apply_post_expert_norm(mix(repeated, choices, torch.ones_like(choices), experts), choices[:, 0])
    return (results.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _forward)
