"""The memory that one forward and backward pass takes, beyond the weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from qlora_kit.backend import Backend
from qlora_kit.engine.anatomy import Anatomy, anatomy_of
from qlora_kit.engine.memory.measuring import LayerCost, layer_costs
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels.attention import Heads, fused_kernels
from qlora_kit.kernels.chunks import CHUNK
from qlora_kit.kernels.experts import ALIGN, experts_at_a_time
from qlora_kit.kernels.head import chunk_rows
from qlora_kit.kernels.mixers import States
from qlora_kit.kernels.varlen import Flash
from qlora_kit.packing import Size
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import outputs_of
from qlora_kit.weights.structure import decoder_layers, stack_names

FLOAT = 4  # bytes
BLOCK = 128  # rows, to which the fused attention kernels round each example's scratch space
WORKSPACE_BLOCKS = 30  # float32 tensors of a block's size, in the recurrence's backward pass


def _logit_bytes(base: Base) -> int:
    """With its float32 copy and its slope, unless those are made a few rows at a time."""
    itemsize = base.dtype.itemsize
    is_copied_whole = not base.backend.cache_elements and itemsize < FLOAT
    ending = anatomy_of(base).ending
    slope_of_cap = FLOAT if ending and ending.cap and not base.backend.cache_elements else 0
    return slope_of_cap + (itemsize + FLOAT + itemsize if is_copied_whole else itemsize)


def _for_experts(base: Base, of_weight: int) -> int:
    """A batch's weights with a copy of their stored bytes, a layer's absmaxes, and the rows that round experts up."""
    ups = [getattr(module, stack_names(module)[0]).shape for module in base.experts.values()]
    if not ups:
        return 0
    count, elements = ups[-1][0], ups[-1][1:].numel()
    batch = min(count, experts_at_a_time(base.backend, elements)) * elements * (of_weight + 1)
    absmaxes = 2 * FLOAT * count * elements // base.quantization.block_size
    rounding = sum(shape.numel() // base.text_config.hidden_size for shape in ups) * ALIGN // 2 * base.dtype.itemsize
    return batch + absmaxes + rounding


def _sparsity(base: Base) -> float:
    dense = sum(module.weight.numel() for module in base.linears.values())
    stacks = [getattr(module, part) for module in base.experts.values() for part in stack_names(module)]
    met = sum(stack[0].numel() * base.active_experts for stack in stacks)
    return (dense + sum(stack.numel() for stack in stacks)) / (dense + met)


class Scratch(NamedTuple):
    """What an attention kernel, or a recurrence, needs in its backward pass, in bytes."""

    row: int = 0  # for each row
    token: int = 0  # for each token, as if nothing were shared
    example: int = 0
    padded_token: int = 0  # as if each example were as long as the longest
    key: int = 0  # for each token of the longest example

    @staticmethod
    def of(heads: Heads) -> "Scratch":
        queries, keys_and_values = heads.queries * heads.width, heads.keys * (heads.width + heads.value_width)
        kernels, itemsize = fused_kernels(heads), heads.dtype.itemsize
        if not kernels:
            score_matrices = 3 if heads.has_cap else 2  # the weights, their gradient, and the cap's slope
            scores = score_matrices * FLOAT * heads.queries * heads.backend.tile_rows
            # Keys and values stand in float32 with their gradients, once for the pack and once for the tile.
            return Scratch(row=2 * FLOAT * keys_and_values, key=scores + 2 * FLOAT * keys_and_values)
        gathered = 2 * itemsize * keys_and_values + FLOAT * keys_and_values // 2  # with gradients, one in float32
        for_each_query_head = itemsize * heads.queries * (heads.width + heads.value_width)
        query_sums = FLOAT * queries
        if isinstance(kernels[0], Flash):
            return Scratch(row=query_sums, token=gathered + for_each_query_head, example=BLOCK * query_sums)
        row_sums = 3 * FLOAT * queries  # the output, its gradient and their product
        return Scratch(row_sums, gathered + 2 * for_each_query_head, BLOCK * query_sums, padded_token=query_sums)

    @staticmethod
    def of_recurrence(states: States) -> "Scratch":
        state = states.heads * states.key_width * states.width
        if not states.may_use_fla:
            return Scratch(example=2 * FLOAT * state)  # the gradients of one level's states, and of the next one's
        # For each head: q, k, v, two products of each, and all their gradients; each chunk's state and triangle, twice.
        elements = states.heads * (6 * states.key_width + 6 * states.width + 2 * CHUNK) + 2 * state // CHUNK
        return Scratch(token=states.dtype.itemsize * elements, example=2 * states.dtype.itemsize * state)

    def bytes(self, size: Size) -> np.ndarray:
        by_example = size.examples * (self.example + size.longest * self.padded_token)
        return size.rows * self.row + size.tokens * self.token + by_example + size.longest * self.key


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes for one row, but for `fixed`."""

    backend: Backend
    layers: tuple[LayerCost, ...]
    scratch: Scratch
    hidden: int  # a layer's input
    arguments: int  # what the model makes for its layers, such as the embeddings and RoPE's angles
    chunk_rows: int  # of the head
    lean_chunk_rows: int
    logits: int  # in a chunk of the head
    all_logits: int  # on the stock path, which has them for every row at once
    fixed: int  # the largest weight that is decompressed, or a recurrence's workspace
    sparsity: float = 1  # the weights that a pass decompresses, for each one that a token meets
    share_in_chunks: float = 0  # of what the layers keep

    @staticmethod
    def of_packed_path(base: Base, anatomy: Anatomy) -> "Footprint":
        scratch = Scratch(
            *np.max(
                [Scratch(), *map(Scratch.of, anatomy.heads), *map(Scratch.of_recurrence, anatomy.states.values())],
                axis=0,
            ).tolist()
        )
        return Footprint._of(base, anatomy, scratch, _logit_bytes(base), 0)._with_chunks(base, anatomy)

    @staticmethod
    def of_padded_path(base: Base) -> "Footprint":
        return Footprint._of(base, None, Scratch(), _logit_bytes(base), 0)

    @staticmethod
    def of_stock_path(base: Base) -> "Footprint":
        itemsize = base.dtype.itemsize
        # A chunk's logits, log-probabilities and their gradients; all logits, their gradient and a chunk's part of it.
        return Footprint._of(base, None, Scratch(), 3 * FLOAT, 3 * itemsize)

    @staticmethod
    def _of(base: Base, anatomy: Anatomy | None, scratch: Scratch, logit: int, whole_logit: int) -> "Footprint":
        (layers, arguments), itemsize = layer_costs(base, anatomy, is_peft=bool(whole_logit)), base.dtype.itemsize
        vocabulary, width = base.skeleton.get_output_embeddings().weight.shape
        largest = max(module.weight.numel() for module in base.linears.values())
        is_decoded = base.format.companions and not base.to_4bit
        of_weight = itemsize + (base.format.decoding_bytes if is_decoded else 0)
        return Footprint(
            backend=base.backend,
            layers=tuple(layers),
            scratch=scratch,
            hidden=itemsize * width,
            arguments=arguments,
            chunk_rows=chunk_rows(vocabulary, base.backend, lean=bool(whole_logit)),
            lean_chunk_rows=chunk_rows(vocabulary, base.backend, lean=True),
            logits=vocabulary * logit,
            all_logits=vocabulary * whole_logit,
            fixed=max(largest * of_weight, _for_experts(base, of_weight)),
            sparsity=_sparsity(base),
        )

    def _with_chunks(self, base: Base, anatomy: Anatomy) -> "Footprint":
        """Our recurrence keeps a state for each chunk, and for the delta rule its errors and a triangle."""
        layers, stack, total = list(self.layers), decoder_layers(base.skeleton)[0], 0
        for name, states in anatomy.states.items():
            elements = states.key_width * states.width // CHUNK + (states.width + CHUNK) * states.is_delta_rule
            kept = 0 if states.may_use_fla else states.heads * elements * (2 if base.dtype == torch.bfloat16 else FLOAT)
            index, total = int(name.removeprefix(f"{stack}.").partition(".")[0]), total + kept
            layers[index] = layers[index].keeping(kept)
        workspace = WORKSPACE_BLOCKS * FLOAT * self.backend.block_elements if total else 0
        share = total / max(1, sum(layer.kept for layer in layers))
        return replace(self, layers=tuple(layers), fixed=max(self.fixed, workspace), share_in_chunks=share)

    def with_dora(self, base: Base, has_dropout: bool) -> "Footprint":
        """It keeps each product's result, and with dropout what the adapter saw. The probe runs PEFT's layers, which
        make an identity matrix and three copies of a weight."""
        shapes = [(outputs_of(m), m.weight.numel() // outputs_of(m)) for m in base.linears.values()]
        itemsize = base.dtype.itemsize
        kept = sum(itemsize * outputs + has_dropout * (itemsize + 1) * inputs for outputs, inputs in shapes)
        in_probe = max(FLOAT * inputs * (inputs + 3 * outputs) for outputs, inputs in shapes)
        layers = tuple(layer.keeping(kept // len(self.layers)) for layer in self.layers)
        return replace(self, layers=layers, fixed=max(self.fixed, in_probe))

    def with_padding(self, size: Size) -> Size:
        """A size with so many more rows as take the memory of a pack's padded routes and chunks."""
        share_on_routes = sum(layer.on_routes for layer in self.layers) / max(1, self._kept[0])
        if not (share_on_routes or self.share_in_chunks):
            return size
        padding = share_on_routes * np.maximum(0, size.examples * size.longest - size.rows)
        in_chunks = CHUNK * (size.examples - 1)  # for each example, half a chunk where it forks and half at its end
        padding = padding + self.share_in_chunks * in_chunks
        return size._replace(rows=size.rows + np.asarray(padding).astype(int))

    def without_gradients(self) -> "Footprint":
        """One layer's tensors are freed before the next one runs."""
        return replace(self, layers=(self._costliest,))

    def bytes(self, size: Size, recomputation: Recomputation) -> int:
        rows, costliest = size.rows, self._costliest
        kept = self._kept[recomputation.layers]
        chunk = min(size.scored, self.lean_chunk_rows if recomputation.is_lean else self.chunk_rows)
        # The scored states, their slopes and their gradient in float32.
        in_head = rows * kept + size.scored * (self.all_logits + 4 * self.hidden) + chunk * self.logits
        if recomputation.is_lean:
            slice_rows = -(-rows // recomputation.slices)
            in_layer = min(rows * costliest.peak, rows * costliest.peak_without_mlp + slice_rows * costliest.peak)
        else:
            in_layer = rows * (self._kept_before_last(recomputation) + costliest.peak)
        in_attention = rows * self.held_in_attention(recomputation) + self.attention_space(size)
        return max(rows * self._held_throughout(recomputation) + max(in_head, in_layer + self.fixed), int(in_attention))

    def of_generating(self) -> int:
        """For each row of a pass that keeps nothing, with its logits and their copies. Attention is counted apart."""
        return self.arguments + self._costliest.peak + 2 * self.logits

    def of_graphs(self, sizes: Iterable[Size]) -> int:
        """CUDA graphs keep their memory to themselves, and share it with each other."""
        return max((self.bytes(size, Recomputation()) for size in sizes), default=0)

    def held_in_attention(self, recomputation: Recomputation) -> int:
        """For each row, during the backward pass of the last layer's attention."""
        return (
            self._held_throughout(recomputation) + self._kept_before_last(recomputation) + self._costliest.in_attention
        )

    def attention_space(self, size: Size) -> np.ndarray:
        """What that takes besides."""
        return self.scratch.bytes(size)

    def _held_throughout(self, recomputation: Recomputation) -> int:
        """The last layer's output, and the inputs of the layers that are recomputed, unless they wait on the host."""
        is_offloaded = recomputation.is_lean and self.backend.has_own_memory
        return self.arguments + self.hidden * (2 if is_offloaded else 1 + recomputation.layers)

    def _kept_before_last(self, recomputation: Recomputation) -> int:
        return max(0, self._kept[recomputation.layers] - self.layers[-1].kept)

    @cached_property
    def _kept(self) -> list[int]:
        """By the other layers, for each number of first layers that are recomputed."""
        return [sum(layer.kept for layer in self.layers[first:]) for first in range(len(self.layers) + 1)]

    @cached_property
    def _costliest(self) -> LayerCost:
        return LayerCost(*np.max([list(vars(layer).values()) for layer in self.layers], axis=0).tolist())
