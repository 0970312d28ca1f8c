"""From final hidden states to log-probabilities, a chunk of rows at a time, so that the full logits never exist.

A log-probability's derivative by its hidden state is one short row, (onehot - softmax) W. It is worked out while the
chunk's logits are at hand, so the backward pass has no logits to keep or to compute again.
"""

from functools import cached_property
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_kit.model.kernels import Kernels, shaped
from qlora_kit.model.linear import CompressedLinear
from qlora_kit.model.tokens import TokenRows


def chunk_rows(vocabulary: int, device: torch.device, lean: bool) -> int:
    """Enough rows that the product with the head's weights is not bound by reading them."""
    return max(16, 2 ** (27 - 2 * lean if device.type == "cuda" else 25 - 3 * lean) // vocabulary)


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) for each row of log-probabilities."""
    return (p.exp() * (p - q)).sum(-1)


class Head:
    """Any module, or none where the states are logits already. Autograd computes each chunk again for its gradient."""

    def __init__(
        self, module: nn.Module, vocabulary: int, kernels: Kernels, scale: float = 1, cap: float | None = None
    ):
        self.module, self.vocabulary, self.kernels, self.scale, self.cap = module, vocabulary, kernels, scale, cap

    @staticmethod
    def of(model: nn.Module, kernels: Kernels) -> "Head":
        """The model's head, with what its own `forward` does to the logits. The probe catches any other shaping."""
        config, module = model.config.get_text_config(), model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        inner = _frozen_part(module)
        is_frozen = type(inner) in (nn.Linear, CompressedLinear) and not any(
            p.requires_grad for p in inner.parameters()
        )
        cap = getattr(config, "final_logit_softcapping", None)
        return (FrozenHead if is_frozen else Head)(module, config.vocab_size, kernels, scale, cap)

    def chunks(self, rows: Tensor, lean: bool = False) -> list[slice]:
        count = -(-len(rows) // chunk_rows(self.vocabulary, rows.device, lean))
        return [slice(len(rows) * index // count, len(rows) * (index + 1) // count) for index in range(count)]

    def distributions(self, states: Tensor) -> Tensor:
        return shaped(self.module(states), self.scale, self.cap).log_softmax(-1)

    def logprobs(self, states: Tensor, wanted: Tensor, lean: bool) -> Tensor:
        def pick(states: Tensor, wanted: Tensor) -> Tensor:
            return self.distributions(states).gather(1, wanted[:, None])[:, 0]

        chunks = self.chunks(states, lean or not isinstance(self.module, nn.Identity))  # planned as a frozen head
        return torch.cat([checkpoint(pick, states[c], wanted[c], use_reentrant=False) for c in chunks])

    def score(self, states: Tensor, wanted: Tensor, lean: bool) -> tuple[Tensor, Tensor]:
        """Without gradients: the log-probabilities, and whether each token is the likeliest."""
        at = self.kernels.log_softmax_at
        parts = [at(self.module(states[c]), wanted[c], self.scale, self.cap, False) for c in self.chunks(states, lean)]
        return torch.cat([logprobs for logprobs, _ in parts]), torch.cat([is_top for _, is_top in parts])


class FrozenHead(Head):
    """A frozen linear head, but for the rows of tokens that are being trained."""

    @cached_property
    def trained(self) -> TokenRows | None:
        return TokenRows.of(self.module)

    def logprobs(self, states: Tensor, wanted: Tensor, lean: bool) -> Tensor:
        linear, ids, rows = _frozen_part(self.module), None, None
        if self.trained:
            ids, rows = self.trained.ids, self.trained.rows.to(states.dtype)
        return _Logprobs.apply(states, rows, ids, wanted, linear, self, lean)


def _frozen_part(head: nn.Module) -> nn.Module:
    return head.token_adapter.base_layer if isinstance(head, TrainableTokensWrapper) else head


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        rows: Tensor | None,
        ids: Tensor,
        wanted: Tensor,
        linear: nn.Module,
        head: Head,
        lean: bool,
    ) -> Tensor:
        weight, logprobs, by_state, by_row = linear.weight, [], torch.empty_like(states), []
        for chunk in head.chunks(states, lean):
            logits = nn.functional.linear(states[chunk], weight, linear.bias)
            if rows is not None:
                logits[:, ids] = nn.functional.linear(
                    states[chunk], rows, None if linear.bias is None else linear.bias[ids]
                )
            picked, slope = head.kernels.log_softmax_at(logits, wanted[chunk], head.scale, head.cap, True)
            logprobs.append(picked)
            if rows is None:
                torch.mm(slope, weight, out=by_state[chunk])
            else:
                by_row.append(slope[:, ids])
                torch.addmm(by_row[-1] @ rows, slope.index_fill_(1, ids, 0), weight, out=by_state[chunk])
            del logits, slope
        ctx.save_for_backward(by_state, *((torch.cat(by_row), states) if by_row else ()))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        by_state, *for_rows = ctx.saved_tensors
        drows = (for_rows[0] * -upstream[:, None]).T @ for_rows[1].float() if for_rows else None
        return (by_state * -upstream[:, None]).to(by_state.dtype), drows, None, None, None, None, None
