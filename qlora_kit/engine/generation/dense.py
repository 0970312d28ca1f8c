"""Decompressing the weights once, and not for every token."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.adapters.applying import is_projection
from qlora_kit.adapters.merging import merged_weight
from qlora_kit.backend import backend_of
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.engine.standins import Swap, swapped
from qlora_kit.weights.quantized import dense_weight
from qlora_kit.weights.structure import decoder_of


@contextmanager
def decompressed(model: nn.Module, budget: Budget) -> Iterator[None]:
    """Dense layers with their adapters merged in, if memory is plentiful. Else each token decompresses them all."""
    layers = [
        Swap(parent, name, module)
        for parent in decoder_of(model).modules()
        for name, module in parent.named_children()
        if is_projection(module) and type(module) is not nn.Linear and not isinstance(parent, LoraLayer)
    ]
    dtype = model.get_input_embeddings().weight.dtype
    weights = sum(getattr(layer, "in_features", 0) * getattr(layer, "out_features", 0) for _, _, layer in layers)
    if not budget.can_spare(weights * dtype.itemsize):
        layers = []
    with swapped(Swap(parent, name, _Dense(layer, dtype)) for parent, name, layer in layers):
        yield


class _Dense(nn.Linear):
    def __init__(self, layer: nn.Module, dtype: torch.dtype):
        super().__init__(1, 1, device="meta")
        frozen = getattr(layer, "base_layer", layer)
        self.weight = nn.Parameter(merged_weight(layer, dense_weight(frozen, dtype)).to(dtype), False)
        self.bias = frozen.bias

    def forward(self, x: Tensor) -> Tensor:
        return backend_of(x.device).product_of_few_rows(x, self.weight, self.bias)
