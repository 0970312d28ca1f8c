"""The decoder layer of Llama and its close kin, over the weights of transformers' own layer.

It exists for what replacing single modules can't do: projections that share their input, the fused elementwise steps,
and a last layer that finishes only the rows that are scored.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qlora_kit.model.attention import Attention
from qlora_kit.model.kernels import Kernels, Rotate, SwiGLU, rms_norm
from qlora_kit.model.linear import Projection, project
from qlora_kit.model.recompute import Thrift


def has_block(config: object) -> bool:
    family, activation = getattr(config, "model_type", None), getattr(config, "hidden_act", None)
    return family in ("llama", "mistral", "qwen2", "qwen3") and activation == "silu"


@dataclass
class Pass:
    """What all the layers share in one pass over a pack."""

    attend: Attention
    cos: Tensor
    sin: Tensor
    row_keys: Tensor | None
    thrift: Thrift


class Block:
    def __init__(self, layer: nn.Module, kernels: Kernels, keys: torch.Generator):
        attention, mlp = layer.self_attn, layer.mlp
        self.layer, self.kernels = layer, kernels
        self.qkv = [Projection.of(m, keys) for m in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.out = [Projection.of(attention.o_proj, keys)]
        self.gate_up = [Projection.of(m, keys) for m in (mlp.gate_proj, mlp.up_proj)]
        self.down = [Projection.of(mlp.down_proj, keys)]

    @property
    def window(self) -> int | None:
        """Qwen sets it layer by layer, and Mistral for the whole model."""
        attention = self.layer.self_attn
        is_mistral = attention.config.model_type == "mistral"
        return attention.config.sliding_window if is_mistral else getattr(attention, "sliding_window", None)

    def __call__(self, x: Tensor, shared: Pass, only: Tensor | None = None) -> Tensor:
        attended, row_keys = self._attend(x, shared), shared.row_keys
        if only is not None:
            x, attended, row_keys = x[only], attended[only], None if row_keys is None else row_keys[only]
        return shared.thrift.rowwise(self._finish, x, attended, row_keys)

    def _attend(self, x: Tensor, shared: Pass) -> Tensor:
        attention = self.layer.self_attn
        projected = project(normed(self.layer.input_layernorm, x), self.qkv, shared.row_keys)
        q, k, v = (y.unflatten(1, (-1, attention.head_dim)) for y in projected)
        if hasattr(attention, "q_norm"):
            q, k = normed(attention.q_norm, q), normed(attention.k_norm, k)
        q, k = (Rotate.apply(self.kernels, y, shared.cos, shared.sin) for y in (q, k))
        return shared.attend(q, k, v, attention.scaling, self.window, None).flatten(1)

    def _finish(self, x: Tensor, attended: Tensor, row_keys: Tensor | None) -> Tensor:
        x = x + project(attended, self.out, row_keys)[0]
        gate, up = project(normed(self.layer.post_attention_layernorm, x), self.gate_up, row_keys)
        return x + project(SwiGLU.apply(self.kernels, gate, up), self.down, row_keys)[0]


def normed(module: nn.Module, x: Tensor) -> Tensor:
    return rms_norm(x, module.weight, module.variance_epsilon)
