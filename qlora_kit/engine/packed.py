"""transformers' layers around our attention, linear layers and head. It has no code for any one family."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from qlora_kit.engine.anatomy import Anatomy
from qlora_kit.engine.ending import Ending, states_before_head
from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.paths import Arrays, Inputs, Path, Work
from qlora_kit.engine.shortcuts import Shared
from qlora_kit.engine.standins import attending
from qlora_kit.engine.wiring import Wiring
from qlora_kit.kernels.attention import Attention, ForestAttention, fused_kernels
from qlora_kit.kernels.elementwise import Kernels, shaped
from qlora_kit.kernels.mixers import Forest
from qlora_kit.kernels.varlen import run_arrays
from qlora_kit.packing import Pack
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_of

ALIGN = 16  # rows of a pack. A CPU's bfloat16 products lose a tenth of their speed on other counts.
FEW_SCORED = 0.9  # of a pack's rows, below which it pays to leave the others out of the last MLP


class PackedPath(Path):
    def __init__(self, model: nn.Module, base: Base, anatomy: Anatomy, ending: Ending, compiled: bool = False):
        super().__init__(model, base)
        self.name = "compiled packed" if compiled else "packed"
        self.anatomy, self.wiring, self.kernels = anatomy, Wiring(model, anatomy), Kernels(compiled)
        self.head, self.is_direct = ending.head(model, self.kernels), ending.is_direct
        self.longest = rope_limit(base.text_config)
        self.can_record = can_record(base, anatomy) and ending.is_direct
        self.pads = bool(self.wiring.routed)
        self.can_generate = bool(anatomy.heads) and not anatomy.mixers  # keys and values are all its state

    def footprint(self) -> Footprint:
        return Footprint.of_packed_path(self.base, self.anatomy)

    def _rows(self, pack: Pack) -> int:
        return len(pack) + -len(pack) % ALIGN

    def _arrays(self, work: Work) -> Arrays:
        pack = work.pack
        arrays = {"tokens": pack.tokens, "positions": pack.positions, "rows": pack.rows} | run_arrays(pack, work.size)
        if work.dropout:
            arrays["row keys"] = row_keys(pack)
        if len(pack.rows) < FEW_SCORED * len(pack):
            arrays["places"] = np.zeros(len(pack), np.int64)
            arrays["places"][pack.rows] = np.arange(len(pack.rows))
        return arrays

    @contextmanager
    def _running(self, work: Work, inputs: Inputs) -> Iterator[Tensor]:
        attend = ForestAttention(work.pack, inputs, work.graph_size)
        scored = (inputs["rows"], inputs["places"]) if "places" in inputs else None
        shared = Shared(
            attend,
            Forest(work.pack, self.backend),
            self.kernels,
            work.recomputation,
            inputs.get("row keys"),
            scored,
            self.pads,
        )
        with self.wiring.installed(shared), self._recomputing(work.recomputation):
            yield self._states(inputs["tokens"], inputs["positions"], inputs["rows"])

    def _states(self, tokens: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        given = {"input_ids": tokens[None], "position_ids": positions[None]}
        if self.is_direct:
            return decoder_of(self.model)(**given, use_cache=False)[0].squeeze(0)[rows]
        return states_before_head(self.model, **given).squeeze(0)[rows]

    def next_logits(self, tokens: np.ndarray, positions: np.ndarray, rows: np.ndarray, attend: Attention) -> Tensor:
        """For generation. The linear layers stay the model's own, which have faster ways for a few rows."""
        with attending(self.wiring.configs, attend, self.wiring.windows):
            states = self._states(*map(self.backend.upload, (tokens, positions, rows)))
        return shaped(self.head.logits(states), self.head.scale, self.head.cap)


def can_record(base: Base, anatomy: Anatomy) -> bool:
    """Tiles and chunks fit only their own pack. Experts, tables on the host and some kinds of RoPE read values back."""
    is_fused = bool(anatomy.heads) and all(map(fused_kernels, anatomy.heads))
    reads_back = base.has_experts or base.has_lookups_on_host or rope_limit(base.text_config) < np.inf
    return is_fused and not (anatomy.mixers or reads_back)


def row_keys(pack: Pack) -> np.ndarray:
    """For dropout: a random odd number for each token, from its example's seed and its position."""
    mixed = (pack.seeds << 32 | pack.positions).view(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(multiplier)
    return (mixed >> np.uint64(32)).astype(np.uint32).view(np.int32) | 1


def rope_limit(config: Any) -> float:
    """Past this length some RoPE kinds change their frequencies, for the whole sequence and so for the whole pack."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [np.inf]
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
        elif settings.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)
