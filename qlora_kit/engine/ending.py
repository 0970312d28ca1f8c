"""What a model does between its last layer and its logits, found by running it."""

__lazy_modules__ = ["peft.utils.other"]

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from qlora_kit.adapters.token_rows import TokenRows
from qlora_kit.engine.standins import stand_in, swapped
from qlora_kit.kernels.elementwise import Kernels
from qlora_kit.kernels.head import FrozenHead, Head
from qlora_kit.kernels.linear import Projection
from qlora_kit.weights.quantized import frozen_projection, is_linear
from qlora_kit.weights.structure import decoder_of

SMALL, LARGE = 2.0**-10, 2.0**30  # logits: far below any cap, and far above


@dataclass(frozen=True)
class Ending:
    """Logits become cap tanh(scale z / cap). The probe catches any other shaping."""

    spare_rows: int  # of the head, whose logits the model cuts off
    scale: float
    cap: float | None
    is_direct: bool  # the head reads just what the decoder gives for the tokens, so the rest of the model need not run

    @staticmethod
    @torch.no_grad()
    def of(model: nn.Module, device: torch.device) -> "Ending":
        ids, rows, read = torch.arange(4, 8, device=device)[None], len(model.get_output_embeddings().weight), []

        def made_up_logits(states: Tensor) -> Tensor:
            read.append(states)
            return torch.tensor([SMALL, LARGE, *[0] * (rows - 2)], device=device).expand(*states.shape[:-1], -1).clone()

        with swapped([stand_in(model, _name_of_head(model), made_up_logits)]):
            logits = model(input_ids=ids, use_cache=False).logits[0, -1]
        is_direct = False
        with suppress(Exception):  # a decoder may need more than the tokens
            is_direct = torch.equal(decoder_of(model)(input_ids=ids, use_cache=False)[0], read[0])
        scale, largest = logits[0].item() / SMALL, logits[1].item()
        cap = largest if largest < scale * LARGE / 2 else None
        return Ending(rows - len(logits), 1 if abs(scale - 1) < 1e-6 else scale, cap, is_direct)

    def head(self, model: nn.Module, kernels: Kernels) -> Head:
        module = model.get_output_embeddings()
        linear = module.token_adapter.base_layer if isinstance(module, TrainableTokensWrapper) else module
        count = len(linear.weight) - self.spare_rows
        settings = (lambda states: module(states)[:, :count]), count, kernels, self.scale, self.cap
        if not is_linear(linear) or any(parameter.requires_grad for parameter in linear.parameters()):
            return Head(*settings)
        whole = frozen_projection(linear)
        frozen = Projection(
            lambda dtype: whole.weight(dtype)[:count], None if whole.bias is None else whole.bias[:count]
        )
        head = FrozenHead(*settings, frozen=frozen)
        if trained := TokenRows.of(module):
            head.trained_ids, head.trained_rows = trained.ids, trained.rows
        return head


class _Reached(Exception):
    pass


def states_before_head(model: nn.Module, **inputs: Any) -> Tensor:
    """The model's own forward pass, which is cut short where it would make the logits."""
    read = []

    def stop(states: Tensor) -> Tensor:
        read.append(states)
        raise _Reached

    with swapped([stand_in(model, _name_of_head(model), stop)]), suppress(_Reached):
        model(**inputs, use_cache=False)
    return read.pop()


def _name_of_head(model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
