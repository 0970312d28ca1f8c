"""The elementwise work between matrix products, with its derivatives written out.

Autograd would keep every intermediate and pass over each again. These keep only their inputs. The same functions run
eagerly, where the in-place steps save passes over memory, and under torch.compile, which fuses each into one kernel.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from qlora_kit.backend import backend_of
from qlora_kit.kernels.compiling import Compiled

Activation = Literal["silu", "gelu"]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """RoPE: (a, b) -> (a cos - b sin, b cos + a sin). `sin` is half as wide as x. A direction of -1 undoes the turn."""
    y = x * cos
    (a, b), (first, second) = x.chunk(2, -1), y.chunk(2, -1)
    first.addcmul_(b, sin, value=-direction)
    second.addcmul_(a, sin, value=direction)
    return y


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """SwiGLU or GeGLU: f(gate) up"""
    active = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return active.mul_(up)


def gated_backward(dy: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        dgate = torch.ops.aten.silu_backward(dy * up, gate)
    else:
        dgate = torch.ops.aten.gelu_backward(dy * up, gate, approximate="tanh")
    return dgate, gated(gate, dy, activation)


def log_softmax_at(
    logits: Tensor, wanted: Tensor, scale: float, cap: float | None, slope: bool
) -> tuple[Tensor, Tensor]:
    """The log-probability of each row's wanted token. With it comes the slope, its negated derivative by the logits
    (softmax - onehot), or else whether it is the likeliest token. `logits` is overwritten."""
    z, bend = logits.to(torch.float32, copy=torch.compiler.is_compiling()), None
    if cap:  # as `shaped`, without its copies
        z.mul_(scale / cap).tanh_()
        bend = z.square().neg_().add_(1) if slope else None
        z.mul_(cap)
    elif scale != 1:
        z.mul_(scale)
    z = z.log_softmax(-1) if torch.compiler.is_compiling() else torch.log_softmax(z, -1, out=z)
    logprobs = z.gather(1, wanted[:, None])
    if not slope:
        return logprobs[:, 0], z.argmax(-1) == wanted
    if torch.compiler.is_compiling():  # a comparison fuses with the rest, and a scatter doesn't
        z = z.exp() - (torch.arange(z.shape[1], device=z.device) == wanted[:, None]).float()
    else:
        z.exp_().scatter_(1, wanted[:, None], logprobs.expm1())
    z = z if bend is None else z.mul_(bend)
    return logprobs[:, 0], (z if scale == 1 else z.mul_(scale)).to(logits.dtype)


def log_softmax_in_cache(
    logits: Tensor, wanted: Tensor, scale: float, cap: float | None, slope: bool
) -> tuple[Tensor, Tensor]:
    """The same without a compiler to fuse it. A CPU takes a few rows at a time, whose float32 copy stays in cache."""
    elements = backend_of(logits.device).cache_elements
    if not elements:
        return log_softmax_at(logits, wanted, scale, cap, slope)
    rows, logprobs, tops = max(1, elements // logits.shape[1]), [], []
    for block, tokens in zip(logits.split(rows), wanted.split(rows), strict=True):
        picked, other = log_softmax_at(block, tokens, scale, cap, slope)
        logprobs.append(picked)
        tops.append(block.copy_(other) if slope else other)
    return torch.cat(logprobs), logits if slope else torch.cat(tops)


def shaped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    z = logits.float() if scale == 1 else logits.float() * scale
    return (z / cap).tanh() * cap if cap else z


class Kernels:
    def __init__(self, compiled: bool = False):
        made = Compiled if compiled else lambda function: function
        self.gated, self.gated_backward, self.rotate = made(gated), made(gated_backward), made(rotate)
        self.log_softmax_at = Compiled(log_softmax_at, log_softmax_in_cache) if compiled else log_softmax_in_cache


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """With a frozen weight."""
    if backend_of(x.device).has_fused_norm:
        return functional.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)
    return Norm.apply(x, weight, eps)


class Norm(torch.autograd.Function):
    """y = w x r, where r = 1 / sqrt(mean(x^2) + eps).  dx = r (g - x r^2 mean(g x)), where g = w dy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        r = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.weight = weight
        ctx.save_for_backward(x, r)
        y = (x * r).to(x.dtype)
        return y if weight is None else y.mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, r = ctx.saved_tensors
        g = dy.to(torch.float32, copy=True) if ctx.weight is None else dy * ctx.weight.float()
        pull = (g * x).mean(-1, keepdim=True).mul_(r.square())
        return g.addcmul_(x, pull, value=-1).mul_(r).to(x.dtype), None, None


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels, ctx.angles = kernels, (cos, sin)
        return kernels.rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        cos, sin = ctx.angles
        return None, ctx.kernels.rotate(dy, cos, sin, -1), None, None


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.kernels, ctx.activation = kernels, activation
        ctx.save_for_backward(gate, up)
        return kernels.gated(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, *ctx.kernels.gated_backward(dy, *ctx.saved_tensors, ctx.activation), None
