"""Attention over a pack's forest through FlexAttention: one kernel, and no dense mask.

The forest is data, so one compilation serves every pack. FlexAttention needs to know, for each pair of 128-row blocks,
whether it is hidden, wholly visible, or masked token by token. That follows from the extremes of `subtree_end` and
`positions` within each block.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from qlora_kit.packing import Pack

BLOCK = 128


def padded_rows(rows: int) -> int:
    """Whole blocks, and at least two: the compiler treats a size of 1 as a case of its own."""
    return max(2, -(-rows // BLOCK)) * BLOCK


def visible_blocks(pack: Pack, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """[query block, key block]: which need the mask, and which are wholly visible."""
    ends, positions = pack.subtree_end.reshape(-1, BLOCK), pack.positions.reshape(-1, BLOCK)
    starts = np.arange(len(ends)) * BLOCK
    some = (starts <= starts[:, None]) & (ends.max(1) > starts[:, None])
    whole = (starts < starts[:, None]) & (ends.min(1) >= starts[:, None] + BLOCK)
    if window:
        some &= positions.min(1)[:, None] - positions.max(1) < window
        whole &= positions.max(1)[:, None] - positions.min(1) < window
    return some & ~whole, whole


def forest_arrays(pack: Pack, windows: Iterable[int | None]) -> dict[str, np.ndarray]:
    arrays = {"ends": pack.subtree_end.astype(np.int32), "depths": pack.positions.astype(np.int32)}
    for window in windows:
        masked, whole = visible_blocks(pack, window)
        for index, table in enumerate([masked, whole, masked.T, whole.T]):  # the backward pass goes key by key
            arrays[f"counts {index} {window}"] = table.sum(1, dtype=np.int32)[None, None]
            arrays[f"blocks {index} {window}"] = np.argsort(~table, 1, kind="stable").astype(np.int32, order="C")[
                None, None
            ]
    return arrays


class FlexForest:
    def __init__(self, inputs: dict[str, Tensor]):
        self.inputs = inputs

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        tables = [self.inputs[f"{part} {index} {window}"] for index in range(4) for part in ("counts", "blocks")]
        q, k, v = (x.transpose(0, 1)[None] for x in (q.contiguous(), k.contiguous(), v.contiguous()))
        per_row = [self.inputs["ends"], self.inputs["depths"]]
        for tensor in (q, k, v, *per_row):
            torch._dynamo.maybe_mark_dynamic(tensor, 2 if tensor.dim() > 1 else 0)
        for table in tables:
            torch._dynamo.maybe_mark_dynamic(table, list(range(2, table.dim())))
        with torch._dynamo.config.patch(recompile_limit=64):  # a process may train several models
            return _compiled()(q, k, v, *per_row, tables, scale, window, cap)[0].transpose(0, 1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ends: Tensor,
    depths: Tensor,
    tables: list[Tensor],
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < ends[key])
        return is_ancestor & (depths[query] - depths[key] < window) if window else is_ancestor

    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        return (score / cap).tanh() * cap

    mask = BlockMask((q.shape[2], q.shape[2]), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)
    options = {"BACKEND": "TRITON"}  # never its decoding kernel, which has no backward pass
    return flex_attention(q, k, v, capped if cap else None, mask, scale, enable_gqa=True, kernel_options=options)


@cache
def _compiled() -> Any:
    return torch.compile(attend, fullgraph=True, dynamic=False)
