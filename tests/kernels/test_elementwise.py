"""Each kernel against its plain formula under autograd, forward and backward, on awkward shapes."""

import math

import torch

from qlora_kit.kernels.elementwise import Gated, Kernels, Norm, Rotate

from formulas import agree


def test_norm():
    weight = torch.randn(7)
    assert agree(lambda x: Norm.apply(x, weight, 0.1), lambda x: torch.rms_norm(x, [7], weight, 0.1), (5, 3, 7))


def test_rope():
    angles = torch.randn(5, 1, 3)

    def reference(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    assert agree(lambda x: Rotate.apply(Kernels(), x, angles.cos().repeat(1, 1, 2), angles.sin()), reference, (5, 2, 6))


def test_swiglu_and_geglu():
    def geglu(g, u):
        return g / 2 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))) * u

    assert agree(lambda g, u: Gated.apply(Kernels(), g, u, "silu"), lambda g, u: g * g.sigmoid() * u, (5, 7), (5, 7))
    assert agree(lambda g, u: Gated.apply(Kernels(), g, u, "gelu"), geglu, (5, 7), (5, 7))
