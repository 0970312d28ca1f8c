"""Keeps transformers from reserving a dense model's size on the GPU before it loads one that will be compressed.

It asks a quantizer how much each parameter will take, and without one assumes the dense size. This quantizer answers
"nothing", and has no other effect.
"""

from typing import Any

from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "qlora-kit"


@register_quantization_config(METHOD)
class NoWarmup(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as the `quantization_config`."""

    def __init__(self) -> None:
        self.quant_method = METHOD


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def param_element_size(self, *arguments: Any) -> float:
        return 0

    def postprocess_model(self, model: nn.Module, **options: Any) -> None:
        self.remove_quantization_config(model)
