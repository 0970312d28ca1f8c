"""What PEFT's layers hold, in the terms of our kernels."""

__lazy_modules__ = ["peft.tuners.lora"]

from dataclasses import replace

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.kernels.linear import Dropout, Factors, Projection
from qlora_kit.weights.quantized import frozen_projection, is_linear


def is_projection(module: nn.Module) -> bool:
    """Whether our kernels compute it: a linear layer, with LoRA, with DoRA or without an adapter."""
    if not isinstance(module, LoraLayer):
        return is_linear(module)
    is_other_kind = module.lora_variant and not module.use_dora.get("default")
    has_more = is_other_kind or module.lora_bias.get("default") or hasattr(module, "parameter_name")
    return not has_more and is_linear(module.base_layer)


def magnitudes_of(module: nn.Module) -> Tensor | None:
    """DoRA's."""
    has_them = isinstance(module, LoraLayer) and module.use_dora.get("default")
    return module.lora_magnitude_vector["default"].weight if has_them else None


def factors_of(layer: LoraLayer) -> Factors:
    """For the frozen weight as [out, in]; an embedding's is [tokens, width]."""
    scale = layer.scaling["default"]
    if "default" in layer.lora_embedding_A:
        return Factors(layer.lora_embedding_B["default"].T, layer.lora_embedding_A["default"].T, scale)
    return Factors(layer.lora_A["default"].weight, layer.lora_B["default"].weight, scale)


def dropout_rate(module: nn.Module) -> float:
    """PEFT gives an embedding's adapter none."""
    if not isinstance(module, LoraLayer) or "default" not in module.lora_A:
        return 0
    return getattr(module.lora_dropout["default"], "p", 0)


def projection_of(module: nn.Module, keys: torch.Generator) -> Projection:
    """`keys` draws what makes this layer's dropout masks differ from the others'."""
    frozen = frozen_projection(getattr(module, "base_layer", module))
    if not isinstance(module, LoraLayer) or module.disable_adapters:
        return frozen
    factors, dropout = factors_of(module), None
    if rate := dropout_rate(module):
        column_keys = torch.randint(-(2**31), 2**31, factors.a.shape[1:], generator=keys, dtype=torch.int32) | 1
        dropout = Dropout(rate, column_keys.to(factors.a.device))
    return replace(frozen, factors=factors, dropout=dropout, magnitudes=magnitudes_of(module))
