"""Layers that carry state from token to token, in a pack.

Three common kinds have shortcuts, which compute a shared prefix once. Like the others in shortcuts.py, they are given
only to modules that have been seen to do exactly that. Any other such layer runs its own code on the pack's routes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from qlora_kit.engine.shortcuts import Shared
from qlora_kit.kernels.elementwise import Gated, rms_norm
from qlora_kit.weights.structure import decoder_layers


def mixers_of(model: nn.Module) -> tuple[str, ...]:
    """By name. Each family's has a short convolution, which nothing else in a decoder has."""
    stack, layers = decoder_layers(model)
    modules = [
        (n, m)
        for index, layer in enumerate(layers)
        for n, m in layer.named_modules(prefix=f"{stack}.{index}")
        if m is not layer
    ]
    return tuple(name for name, module in modules if any(isinstance(child, nn.Conv1d) for child in module.children()))


def on_routes(module: Callable[..., Any], shared: Shared, *arguments: Any, **options: Any) -> Any:
    """The module gets a batch. Its projections still take each of the pack's rows once; see `Wiring`."""
    routes, rows = shared.forest.routes, len(shared.forest.pack)

    def spread(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(spread, value))
        return routes.spread(value[0]) if isinstance(value, Tensor) and value.shape[:2] == (1, rows) else value

    result = module(*spread(arguments), **{name: spread(value) for name, value in options.items()})
    if isinstance(result, tuple):
        return routes.collect(result[0])[None], *result[1:]
    return routes.collect(result)[None]


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3.5's."""

    def __call__(self, module: nn.Module, shared: Shared, hidden_states: Tensor, *others: Any, **unused: Any) -> Tensor:
        x = hidden_states[0]
        mixed, gate, b, a = (
            layer(x) for layer in (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        )
        q, k, v = silu(shared.forest.convolve(mixed, module.conv1d)).split(
            [module.key_dim, module.key_dim, module.value_dim], 1
        )
        q, k = (y.unflatten(1, (-1, module.head_k_dim)) for y in (q, k))
        decay = -module.A_log.float().exp() * softplus(a.float() + module.dt_bias)
        y = shared.forest.recur(q, k, v.unflatten(1, (-1, module.head_v_dim)), decay, b.sigmoid())
        # The module divides q by the root of its width. After the norm, that shows only in the epsilon.
        y = rms_norm(y, module.norm.weight, module.norm.variance_epsilon * module.head_k_dim)
        return module.out_proj(Gated.apply(shared.kernels, gate, y.flatten(1), "silu"))[None]


@dataclass(frozen=True)
class Mamba2:
    """Granite 4's and Nemotron's."""

    step_limits: tuple[float, float]

    def __call__(self, module: nn.Module, shared: Shared, hidden_states: Tensor, *others: Any, **unused: Any) -> Tensor:
        inner, keys = module.intermediate_size, module.n_groups * module.ssm_state_size
        gate, mixed, step = module.in_proj(hidden_states[0]).split([inner, inner + 2 * keys, module.num_heads], 1)
        x, k, q = silu(shared.forest.convolve(mixed, module.conv1d)).split([inner, keys, keys], 1)
        q, k = (y.unflatten(1, (module.n_groups, -1)) for y in (q, k))
        x, step = x.unflatten(1, (module.num_heads, -1)), softplus(step + module.dt_bias).clamp(*self.step_limits)
        y = shared.forest.recur(q, k, x * step[..., None].to(x.dtype), -module.A_log.float().exp() * step.float())
        y = torch.addcmul(y, x, module.D[:, None].to(x.dtype))
        return module.out_proj(module.norm(y.flatten(1)[None], gate[None]).to(x.dtype))


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's."""

    def __call__(self, module: nn.Module, shared: Shared, hidden_states: Tensor, *others: Any, **unused: Any) -> Tensor:
        before, after, x = module.in_proj(hidden_states[0]).chunk(3, 1)
        return module.out_proj(after * shared.forest.convolve(before * x, module.conv))[None]


def mixer_shortcuts(module: nn.Module) -> list[Any]:
    """Those to try on it."""
    limits = [getattr(module, "time_step_limit", None), (getattr(module, "time_step_min", 0), torch.inf)]
    return [GatedDeltaNet(), ShortConvolution(), *(Mamba2((pair[0], pair[1])) for pair in limits if pair)]
