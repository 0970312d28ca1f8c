"""Faster ways to compute three kinds of module that most families share.

A module is given one only if it has been seen to do exactly that (anatomy.py). Its class and its family don't matter.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels.attention import Attention
from qlora_kit.kernels.elementwise import Activation, Gated, Kernels, Rotate, rms_norm
from qlora_kit.kernels.mixers import Forest
from qlora_kit.kernels.weighing import Weighing


@dataclass
class Shared:
    """What all the layers share in one pass over a pack."""

    attend: Attention | None  # or the model's own attention runs
    forest: Forest
    kernels: Kernels = field(default_factory=Kernels)
    recomputation: Recomputation = field(default_factory=Recomputation)
    row_keys: Tensor | None = None  # of the rows at hand, for dropout
    scored: tuple[Tensor, Tensor] | None = None  # the rows that are scored, and each row's place among them
    has_routes: bool = False  # some of its modules run on them
    projected: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # an input and a result, made early
    angles: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Shortcut(Protocol):
    def __call__(self, module: nn.Module, shared: Shared, /, *arguments: Any, **options: Any) -> Any: ...


@dataclass(frozen=True)
class RmsNorm:
    """Without the float32 copies that autograd would keep."""

    eps: float
    adds_one: bool  # to its weight, as Gemma's does

    def __call__(self, module: nn.Module, shared: Shared, x: Tensor) -> Tensor:
        return rms_norm(x, module.weight.float() + 1 if self.adds_one else getattr(module, "weight", None), self.eps)


@dataclass(frozen=True)
class GatedMlp:
    """Without keeping the activation."""

    activation: Activation

    def __call__(self, module: nn.Module, shared: Shared, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        inner = Gated.apply(shared.kernels, module.gate_proj(rows), module.up_proj(rows), self.activation)
        return module.down_proj(inner).view(x.shape)


@dataclass(frozen=True)
class RotaryAttention:
    """With a third of the operations for RoPE, and no transposing."""

    scale: float
    has_window: bool
    cap: float | None

    def __call__(
        self,
        module: nn.Module,
        shared: Shared,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **unused: Any,
    ) -> tuple[Tensor, None]:
        x = hidden_states.squeeze(0)
        q, k, v = (
            layer(x).view(len(x), -1, module.head_dim) for layer in (module.q_proj, module.k_proj, module.v_proj)
        )
        if hasattr(module, "q_norm"):
            q, k = module.q_norm(q), module.k_norm(k)
        cos, sin = position_embeddings
        if cos not in shared.angles:
            shared.angles[cos] = cos[0, :, None], sin[0, :, None, : module.head_dim // 2].contiguous()
        q, k = (Rotate.apply(shared.kernels, y, *shared.angles[cos]) for y in (q, k))
        assert shared.attend
        window = module.config.sliding_window if self.has_window else None
        attended = shared.attend(q, k, v, Weighing(self.scale, window, self.cap))
        return module.o_proj(attended.flatten(1)).unsqueeze(0), None
