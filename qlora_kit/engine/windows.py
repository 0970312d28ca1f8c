"""Which attention modules have a window. Some families say so only through the masks that they make for them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from qlora_kit.engine.sketch import Sketch
from qlora_kit.engine.standins import CHUNKED, SLIDING, implemented_by

NAME = "noting windows"


def windows_of(sketch: Sketch) -> dict[str, str | None]:
    """By each one's name: the setting that its mask is made from, if any."""
    if not any(getattr(config, setting, None) for config in sketch.configs for setting in (SLIDING, CHUNKED)):
        return {}
    with implemented_by(sketch.configs, NAME):
        sketch.trace([], [0, 1, 2, 3])
    return {name: vars(module).pop(NAME) for name, module in sketch.model.named_modules() if NAME in vars(module)}


def _mask(*, mask_function: Any, local_size: int | None = None, **others: Any) -> Tensor:
    """It only carries the setting's name. A sliding window sees across the end of a chunk."""
    mask = torch.zeros(1, 1, 4, 4)
    mask.setting = None
    if local_size:
        first = torch.tensor(0)
        mask.setting = SLIDING if mask_function(first, first, first + local_size, first + local_size - 1) else CHUNKED
    return mask


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **others: Any) -> Any:
    if hasattr(attention_mask, "setting"):
        vars(module)[NAME] = attention_mask.setting
    return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None


AttentionMaskInterface.register(NAME, _mask)
AttentionInterface.register(NAME, _attention)
