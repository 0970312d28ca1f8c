"""Adapters on stacks of experts. PEFT holds them, but would add B A to the whole stack in each pass."""

__lazy_modules__ = ["peft.tuners.lora.layer"]

from collections.abc import Iterator
from functools import partial
from typing import Any

from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from qlora_kit.adapters.applying import factors_of
from qlora_kit.kernels.experts import by_expert
from qlora_kit.kernels.linear import Factors
from qlora_kit.weights.experts import has_our_routine
from qlora_kit.weights.structure import stack_names


def is_on_stack(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper for one of a layer's two stacks."""
    if not isinstance(module, ParamWrapper) or "has_gate" not in vars(module.get_base_layer()):
        return False
    return module.parameter_name in stack_names(module.get_base_layer())


def apply_as_factors(model: nn.Module) -> None:
    for module in model.modules():
        if is_on_stack(module) and has_our_routine(module.get_base_layer()):
            module.forward = partial(_hand_on, module)


def _hand_on(wrapper: ParamWrapper, *arguments: Any, factors: dict[str, Factors] | None = None, **options: Any) -> Any:
    """The wrappers of a layer's two stacks lie one inside the other."""
    own = {} if wrapper.disable_adapters else {wrapper.parameter_name: factors_of(wrapper)}
    return wrapper.base_layer(*arguments, factors=(factors or {}) | own, **options)


def merged_expert(module: nn.Module, part: str, number: int, frozen: Tensor) -> Tensor:
    """`module` holds the experts, in any wrappers. `frozen` is that one's matrix, as the model has it."""
    for wrapper in _wrappers(module):
        if wrapper.parameter_name == part:
            whole, is_transposed = factors_of(wrapper), wrapper.get_base_layer().is_transposed
            a, b = by_expert(whole.a, whole.b, wrapper.num_experts)
            own = Factors(a[number], b[number], whole.scale)
            return own.merged_into(frozen.T).T if is_transposed else own.merged_into(frozen)
    return frozen


def _wrappers(module: nn.Module) -> Iterator[ParamWrapper]:
    while isinstance(module, ParamWrapper):
        yield module
        module = module.base_layer
