"""The trained rows of an otherwise frozen embedding or head.

PEFT's own layer copies the whole matrix in every pass, and waits for the device to send it the rows' ids.
"""

__lazy_modules__ = ["peft.utils.other"]

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn


class TokenRows:
    def __init__(self, wrapper: TrainableTokensWrapper):
        tokens = wrapper.token_adapter
        self.frozen: nn.Module = tokens.base_layer
        self.rows: Tensor = tokens.trainable_tokens_delta["default"]
        self.ids = torch.tensor(tokens.token_indices["default"], device=self.rows.device)

    @staticmethod
    def of(module: nn.Module) -> "TokenRows | None":
        is_in_use = isinstance(module, TrainableTokensWrapper) and not module.token_adapter.disable_adapters
        return TokenRows(module) if is_in_use else None

    def embed(self, tokens: Tensor) -> Tensor:
        frozen = self.frozen(tokens)
        is_trained, place = (tokens[..., None] == self.ids).max(-1)
        trained = nn.functional.embedding(place, self.rows).to(frozen.dtype)
        if hasattr(self.frozen, "embed_scale"):  # Gemma's, which it rounds first
            trained = trained * torch.as_tensor(self.frozen.embed_scale).to(frozen.dtype)
        return torch.where(is_trained[..., None], trained, frozen)
