"""A dense weight in bitsandbytes' 4-bit format.

Each block of weights is divided by its largest magnitude, its absmax, and each weight becomes the nearest of 16
levels. Double quantization then stores the absmaxes in 8 bits, in blocks of 256.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from bitsandbytes.functional import QuantState, get_4bit_type, quantize_4bit, quantize_blockwise
from torch import Tensor

from qlora_kit.backend import backend_of
from qlora_kit.config import Quantization
from qlora_kit.weights.quantized import FourBit

CACHED = 2**18  # weights that stay in the cache, with their temporaries


def quantize(weight: Tensor, settings: Quantization) -> FourBit:
    """`weight` is [out, in]. Training and export both call this, so they see the very same weights."""
    size, kind = settings.block_size, settings.type
    if not backend_of(weight.device).cache_elements or weight.numel() % size:
        options = {"blocksize": size, "compress_statistics": settings.double_quant, "quant_type": kind}
        return FourBit(*quantize_4bit(weight.contiguous(), **options))
    levels = get_4bit_type(kind, weight.device)
    packed, absmax = _nearest_levels(weight.reshape(-1, size), levels)
    return _with_constants(packed, absmax, weight.shape, weight.dtype, settings)


def quantize_stack(experts: Iterable[Tensor], shape: torch.Size, settings: Quantization) -> FourBit:
    """What `quantize` gives for the whole stack, from one expert at a time. Each must fill whole blocks."""
    plainly = settings.model_copy(update={"double_quant": False})
    for index, weight in enumerate(experts):
        own = quantize(weight, plainly)
        if index == 0:
            packed, absmax = (part.new_empty(shape[0], part.numel()) for part in (own.packed, own.state.absmax))
        packed[index], absmax[index] = own.packed.flatten(), own.state.absmax
    return _with_constants(packed.view(-1, 1), absmax.flatten(), shape, own.state.dtype, settings)


def _with_constants(
    packed: Tensor, absmax: Tensor, shape: torch.Size, dtype: torch.dtype, settings: Quantization
) -> FourBit:
    levels, nested = get_4bit_type(settings.type, packed.device), {}
    if settings.double_quant:
        offset = absmax.mean()
        absmax, state2 = quantize_blockwise(absmax - offset, blocksize=256)
        nested = {"offset": offset, "state2": state2}
    return FourBit(packed, QuantState(absmax, shape, levels, settings.block_size, settings.type, dtype, **nested))


def _nearest_levels(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The bits that bitsandbytes gives on CPU, where its binary search is several times slower than 15 comparisons."""
    order = levels.argsort()
    midpoints = ((levels[order[:-1]] + levels[order[1:]]) / 2).numpy()
    absmax = torch.maximum(blocks.amax(1), -blocks.amin(1)).float().abs_()
    weights, scales = blocks.float().numpy(), (1 / absmax[:, None].clamp(min=1e-38)).numpy()
    packed, step = np.empty((len(blocks), blocks.shape[1] // 2), np.uint8), max(1, CACHED // blocks.shape[1])

    def round_rows(start: int) -> None:
        rows = slice(start, start + step)
        scaled = weights[rows] * scales[rows]
        ranks = np.zeros(scaled.shape, np.uint8)
        for midpoint in midpoints:
            ranks += (scaled > midpoint).view(np.uint8)
        pairs = ranks.view("<u2")
        packed[rows] = pairs << 4 | pairs >> 8

    if len(blocks) <= step:
        round_rows(0)
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(round_rows, range(0, len(blocks), step)))
    if not order.equal(torch.arange(16)):  # FP4's codes are not in the order of its levels
        packed = (order[:, None] << 4 | order).flatten().byte().numpy()[packed]
    return torch.from_numpy(packed).view(-1, 1), absmax
