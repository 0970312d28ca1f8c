"""Products with frozen weights in 8-bit integers, which are faster than exact ones, and off by one or two percent.

    x W = (x H) (H' W),  where H is a Hadamard rotation of each 64 columns of x

Each row of x H, and each column of H' W, is rounded to integers with a scale of its own. Unrotated, a few huge
activations would set a row's scale, and leave the others no digits. The rotation spreads each over 64.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qlora_kit.backend import Backend, backend_of
from qlora_kit.kernels.compiling import Compiled
from qlora_kit.kernels.trial import check_close, falling_back

BLOCK = 64
LARGEST_CODE = 127


def to_codes(z: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """With a scale for each row. `z` may be overwritten."""
    scales = torch.maximum(z.amax(1, keepdim=True), -z.amin(1, keepdim=True)).float().clamp_(min=1e-30) / largest
    z = z.to(torch.float32, copy=torch.compiler.is_compiling())
    return z.div_(scales).round_().to(torch.int8), scales


def add_scaled(y: Tensor, sums: Tensor, row_scales: Tensor, column_scales: Tensor, beta: float) -> Tensor:
    """beta y + the product, which is added before it is rounded to y's format. Both may be overwritten."""
    total = sums.to(torch.float32, copy=torch.compiler.is_compiling()).mul_(row_scales).mul_(column_scales)
    return (total.add_(y, alpha=beta) if beta else total).to(y.dtype)


class Int8:
    def __init__(self, compiled: bool = False):
        made = Compiled if compiled else lambda function: function
        self.to_codes, self.add_scaled = made(to_codes), made(add_scaled)

    def rounded(self, x: Tensor) -> "Rounded | None":
        """None where the product must stay exact."""
        backend = backend_of(x.device)
        if x.shape[1] % BLOCK or not _is_right(backend):
            return None
        return Rounded(self, *self.to_codes(_rotated(x), backend.largest_input_code))


@dataclass
class Rounded:
    """The first factor, which several products may share."""

    kernels: Int8
    codes: Tensor
    scales: Tensor

    def takes(self, weight: Tensor) -> bool:
        return weight.shape[1] % BLOCK == 0

    def times(self, weight: Tensor, y: Tensor | None, beta: float) -> Tensor:
        """beta y + x weight"""
        codes, scales = self.kernels.to_codes(_rotated(weight.T), LARGEST_CODE)
        sums = backend_of(weight.device).integer_product(self.codes, codes.contiguous())
        if y is None:
            y, beta = weight.new_empty(sums.shape), 0
        return self.kernels.add_scaled(y, sums, self.scales, scales.T, beta)


def _rotated(x: Tensor) -> Tensor:
    rotation = _hadamard(x.dtype, x.device)
    if x.T.is_contiguous():  # a weight in the backward pass, which is rotated as it lies
        return (rotation.T @ x.T.view(-1, BLOCK, len(x))).view(x.T.shape).T
    return (x.reshape(-1, BLOCK) @ rotation).view(x.shape)


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """With random signs, or whatever a block's columns have in common would gather in the first."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = 2 * torch.randint(2, (BLOCK, 1), generator=torch.Generator().manual_seed(0)) - 1
    return backend_of(device).upload(signs * matrix / BLOCK**0.5).to(dtype)


@cache
def _is_right(backend: Backend) -> bool:
    """On the largest codes too, which some processors' instructions would clip."""
    with falling_back("products in 8 bits"):
        generator, most = torch.Generator().manual_seed(0), backend.largest_input_code
        a = torch.randint(-most, most + 1, (9, BLOCK), generator=generator, dtype=torch.int8)
        b = torch.randint(-LARGEST_CODE, LARGEST_CODE + 1, (BLOCK, BLOCK), generator=generator, dtype=torch.int8)
        a[0], b[0] = most, LARGEST_CODE
        check_close(
            [backend.integer_product(*map(backend.upload, (a, b)))],
            [backend.upload(a.int() @ b.int().T)],
            torch.float32,
        )
        return True
    return False
