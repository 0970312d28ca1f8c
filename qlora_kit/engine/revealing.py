"""Changes to a model, for the length of the probe, under which a fault shows on a short text and rounding does not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.adapters.applying import factors_of
from qlora_kit.adapters.on_experts import is_on_stack
from qlora_kit.weights.experts import has_our_routine, stack_of
from qlora_kit.weights.quantized import dense_weight, is_linear
from qlora_kit.weights.structure import decoder_layers

SHORT_WINDOW = 4  # tokens
ADAPTER_SHARE = 0.05  # the size of a made-up adapter's BA, beside its layer's weights


@contextmanager
def window_shortened(model: nn.Module, setting: str, window: int | None) -> Iterator[None]:
    """A real window is far longer than the probe's examples. The config has it, and some layers keep a copy."""
    holders: list[Any] = [model.config.get_text_config(), *model.modules()]
    with ExitStack() as stack:
        for holder in holders:
            if window and vars(holder).get(setting) == window:
                stack.callback(setattr, holder, setting, window)
                setattr(holder, setting, min(window, SHORT_WINDOW))
        yield


@contextmanager
def attention_softened(model: nn.Module) -> Iterator[None]:
    """Gemma 4 leaves the scale of its scores to its norms. If those are sharp, rounding decides who is attended to."""
    layers = [
        m
        for m in decoder_layers(model)[1].modules()
        if all(hasattr(m, part) for part in ("scaling", "head_dim", "q_norm"))
    ]
    with ExitStack() as stack:
        for layer in (layer for layer in layers if layer.scaling == 1 and hasattr(layer.q_norm, "weight")):
            weight = layer.q_norm.weight.data
            stack.callback(weight.copy_, weight.clone())
            weight *= layer.head_dim**-0.5
        yield


@contextmanager
def made_up_adapters(model: nn.Module, wanted: bool) -> Iterator[dict[str, Tensor]]:
    """A new adapter's B is zero, which would hide any fault in how adapters are applied, and all of A's gradient."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer) and "default" in module.lora_B]
    blank = [layer for layer in layers if wanted and not layer.lora_B["default"].weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for layer in blank:
            factors = factors_of(layer)
            a, b = factors.a.data, factors.b.data
            b.copy_(torch.randn(b.shape, generator=generator))
            size_of_term = factors.scale * a.norm() * len(b) ** 0.5  # of s B A, since B's elements have variance 1
            b *= ADAPTER_SHARE * _size_of_weight(layer, model.dtype) / size_of_term
        yield {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad and wanted}
    finally:
        for layer in blank:
            layer.lora_B["default"].weight.data.zero_()
        model.zero_grad()


def _size_of_weight(layer: LoraLayer, dtype: torch.dtype) -> Tensor | float:
    if is_on_stack(layer) and has_our_routine(layer.get_base_layer()):
        stack = stack_of(layer.get_base_layer(), layer.parameter_name)
        return stack.dense([0]).float().norm() * stack.count**0.5
    return dense_weight(layer.base_layer, dtype).norm() if is_linear(layer.base_layer) else 1
