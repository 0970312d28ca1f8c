"""The blocks of llama.cpp's types, as far as choosing their codes again needs. The `gguf` package decodes them."""

from typing import NamedTuple

import gguf
import numpy as np

from qlora_kit.weights.gguf.stored import Kind


class Plane(NamedTuple):
    """Some bits of every code. Runs of `run` codes lie in the same bytes, each run higher than the one before."""

    start: int  # in the block's bytes
    bits: int
    run: int


class Blocks(NamedTuple):
    levels: tuple[int, ...]  # by code
    planes: tuple[Plane, ...]  # from the lowest bits up
    has_one_scale: bool = False  # a float16 in its first two bytes, so that we can choose that too


def _from(lowest: int, count: int) -> tuple[int, ...]:
    return tuple(range(lowest, lowest + count))


WITH_RANGES = (Kind.Q4_K, Kind.Q5_K)
BLOCKS = {  # 8 bits lose too little to be worth it
    Kind.Q4_0: Blocks(_from(-8, 16), (Plane(2, 4, 16),), True),
    Kind.Q4_1: Blocks(_from(0, 16), (Plane(4, 4, 16),)),
    Kind.Q5_0: Blocks(_from(-16, 32), (Plane(6, 4, 16), Plane(2, 1, 1)), True),
    Kind.Q5_1: Blocks(_from(0, 32), (Plane(8, 4, 16), Plane(4, 1, 1))),
    Kind.IQ4_NL: Blocks(gguf.quants.IQ4_NL.kvalues, (Plane(2, 4, 16),), True),
    Kind.Q3_K: Blocks(_from(-4, 8), (Plane(32, 2, 32), Plane(0, 1, 32))),
    Kind.Q4_K: Blocks(_from(0, 16), (Plane(16, 4, 32),)),
    Kind.Q5_K: Blocks(_from(0, 32), (Plane(48, 4, 32), Plane(16, 1, 32))),
    Kind.Q6_K: Blocks(_from(-32, 64), (Plane(0, 4, 64), Plane(128, 2, 32))),
}


def with_codes(kind: Kind, data: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`data` are a matrix's bytes, and `codes` has one for each weight. The scales stay."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks, rest = data.reshape(-1, size).copy(), codes.reshape(-1, weights)
    for start, bits, run in BLOCKS[kind].planes:
        runs = (rest & (2**bits - 1)).reshape(len(blocks), -1, 8 // bits, run)
        packed = sum(runs[:, :, place] << (place * bits) for place in range(8 // bits))
        blocks[:, start : start + weights * bits // 8] = np.reshape(packed, (len(blocks), -1))
        rest = rest >> bits
    return blocks.reshape(data.shape)


def with_scales(kind: Kind, data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """For a type with one scale."""
    blocks = data.reshape(len(scales), -1).copy()
    blocks[:, :2] = scales.astype(np.float16)[:, None].view(np.uint8)
    return blocks.reshape(data.shape)


def with_ranges(data: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For Q4_K and Q5_K. Eight scales are each six bits times one float16, and so are eight negated offsets."""
    wanted = np.stack([scales.reshape(-1, 8), -offsets.reshape(-1, 8)], 1)
    units = (wanted.max(2, keepdims=True) / 63).astype(np.float16)
    steps = np.rint(wanted / np.where(units == 0, np.float32(1), units)).clip(0, 63).astype(np.uint8)
    first, last = steps[..., :4], steps[..., 4:]  # the last four's high bits fill the bytes of the first four
    blocks = data.reshape(len(wanted), -1).copy()
    blocks[:, :4] = units.reshape(-1, 2).view(np.uint8)
    blocks[:, 4:12] = (first | last >> 4 << 6).reshape(-1, 8)
    blocks[:, 12:16] = last[:, 0] & 15 | last[:, 1] << 4
    return blocks.reshape(data.shape)


def scales_and_offsets(kind: Kind, data: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Of each weight: what the lowest and the highest code would decode to tells both."""
    levels = BLOCKS[kind].levels
    low, high = (
        gguf.dequantize(with_codes(kind, data, np.full(shape, code, np.uint8)), kind) for code in (0, len(levels) - 1)
    )
    scales = (high - low) / (levels[-1] - levels[0])
    return scales, low - levels[0] * scales


def encode(weight: np.ndarray, kind: Kind) -> np.ndarray:
    """Plain rounding. The `gguf` package lacks Q6_K, whose scales are a signed byte for each 16, times a float16."""
    if kind != Kind.Q6_K:
        return gguf.quantize(weight, kind)

    def farthest(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, np.abs(values).argmax(-1)[..., None], -1)

    def divided(values: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.rint(values / np.where(by == 0, np.float32(1), by))

    groups = weight.reshape(-1, 16, 16)
    wanted = farthest(groups)[..., 0] / -32
    overall = (farthest(wanted) / -128).astype(np.float16)
    steps = divided(wanted, overall).clip(-128, 127)
    codes = divided(groups, (steps * overall)[..., None]).clip(-32, 31) + 32
    parts = [np.zeros((len(groups), 192), np.uint8), steps.astype(np.int8).view(np.uint8), overall.view(np.uint8)]
    return with_codes(kind, np.concatenate(parts, 1), codes.astype(np.uint8)).reshape(*weight.shape[:-1], -1)
