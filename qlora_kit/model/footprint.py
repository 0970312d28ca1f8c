"""The memory that one forward and backward pass takes, beyond the weights, worked out from the model's shape."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from qlora_kit.model.attention import Heads, fused_kernels
from qlora_kit.model.base import Base, decoder_layers
from qlora_kit.model.head import chunk_rows
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.tiles import TILE
from qlora_kit.model.varlen import Flash
from qlora_kit.packing import Size

BLOCK = 128  # rows, to which the fused attention kernels round each example's scratch space


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes for one row, but for `weight`."""

    device: torch.device
    layers: int
    vocabulary: int
    hidden: int  # a layer's input
    attention: int  # what a layer's attention keeps for the backward pass
    mlp: int  # what its MLP keeps
    attention_work: int  # what their backward passes need besides
    mlp_work: int
    gathered: int  # a fused attention kernel's keys and their gradients, for each token as if nothing were shared
    scratch: int  # its float32 gradients of the queries
    pads_scratch: bool  # to the longest example, for each of them
    uses_tiles: bool  # in some layer
    logits: int  # in a chunk of the head
    all_logits: int  # on the stock path, which has them for every row at once
    weight: int  # the largest that is decompressed, and any copy of the embeddings

    @classmethod
    def of(cls, base: Base, path: str, rank: int, trains_tokens: bool = False) -> "Footprint":
        config, size, is_cuda = base.text_config, base.dtype.itemsize, base.device.type == "cuda"
        d, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or d // heads
        q, kv = heads * width, (getattr(config, "num_key_value_heads", None) or heads) * width
        inner = getattr(config, "intermediate_size", None) or 4 * d
        inner = max(inner) if isinstance(inner, list) else inner
        if experts := getattr(config, "num_experts_per_tok", None):
            inner = max(inner, experts * ((getattr(config, "moe_intermediate_size", None) or inner) + d))
        layer = decoder_layers(base.skeleton)[1]
        norms = sum("norm" in name.lower() for name, _ in layer[0].named_children())
        normed_heads = q + kv if any(name.endswith("q_norm") for name, _ in layer[0].named_modules()) else 0

        attention, mlp = (
            size * (2 * d + 2 * q + 2 * kv + normed_heads + 4 * rank),
            size * (2 * d + 3 * inner + 3 * rank),
        )
        if path != "fused":  # transformers' norms keep float32 copies, and its MLP the activation too
            attention += (4 - size) * (2 * d + normed_heads) + 8 * d * max(0, norms - 2) + 4 * normed_heads + size * q
            mlp += size * inner
        if path == "stock":  # PEFT keeps each adapter's input in float32, and attention its repeated keys
            attention, mlp = attention + 4 * (3 * d + 3 * q), mlp + 4 * (2 * d + 3 * inner)
        cap, window = (getattr(config, name, None) for name in ("attn_logit_softcapping", "sliding_window"))
        kinds = [
            Heads(base.device, base.dtype, heads, kv // width, width, width, w, bool(cap))
            for w in {False, bool(window)}
        ]
        kernels = [next(iter(fused_kernels(kind)), None) for kind in kinds]
        is_fused, is_flash = any(kernels), isinstance(kernels[0], Flash)
        tiles = 0 if all(kernels) else 8 * q + 16 * kv + TILE[base.device.type] * (3 if cap else 2) * 4 * heads
        gathered = size * (4 * kv + (2 if is_flash else 4) * q) + 4 * kv
        copied = 4 if size == 4 else 8  # a logit, with its float32 copy and its slope
        decoding = 1 if base.to_4bit or not base.format.companions else 1 + 8 // size
        largest = max(module.weight.numel() for module in base.linears.values()) * size * decoding
        return cls(
            device=base.device,
            layers=len(layer),
            vocabulary=config.vocab_size,
            hidden=size * d,
            attention=attention,
            mlp=mlp,
            attention_work=size * (d + q) + max(tiles, size * (q + 2 * kv) + (0 if is_flash else 12 * q)),
            mlp_work=size * (2 * d + 2 * inner),
            gathered=gathered * is_fused,
            scratch=4 * q * is_fused,
            pads_scratch=not is_flash,
            uses_tiles=not all(kernels),
            logits=config.vocab_size * (3 * copied if path == "stock" else copied if is_cuda else size),
            all_logits=config.vocab_size * size * 3 if path == "stock" else 0,
            weight=largest + trains_tokens * 2 * size * d * config.vocab_size,
        )

    def bytes(self, size: Size, thrift: Thrift) -> int:
        rows, scored = size.rows, size.scored
        mlp_rows = -(-rows // max(1, thrift.slices))
        head = min(scored, chunk_rows(self.vocabulary, self.device, thrift.lean)) * self.logits
        head += scored * (self.all_logits + 4 * self.hidden)
        kept = (self.layers - thrift.layers) * rows * (self.attention + self.mlp)
        in_last_layer = kept if kept else rows * self.attention + mlp_rows * self.mlp
        in_mlp = in_last_layer + self.weight + mlp_rows * self.mlp_work
        in_attention = rows * self.held_in_attention(thrift) + self.attention_space(size)
        return max(rows * self._inputs(thrift) + max(kept + head, in_mlp), int(in_attention))

    def of_graphs(self, sizes: Iterable[Size]) -> int:
        """CUDA graphs keep their memory to themselves, and share it with each other."""
        return max((self.bytes(size, Thrift()) for size in sizes), default=0)

    def held_in_attention(self, thrift: Thrift) -> int:
        """For each row, during the backward pass of the last layer's attention. That layer's MLP is done by then."""
        earlier_layers = max(0, self.layers - thrift.layers - 1) * (self.attention + self.mlp)
        return self._inputs(thrift) + earlier_layers + self.attention + self.attention_work

    def attention_space(self, size: Size) -> np.ndarray:
        """What that takes besides."""
        queries = size.examples * size.longest if self.pads_scratch else size.rows
        return self.weight + size.tokens * self.gathered + (queries + BLOCK * size.examples) * self.scratch

    def _inputs(self, thrift: Thrift) -> int:
        """Of the layers that are recomputed. On a GPU, a lean pass has them wait on the host."""
        return self.hidden * (1 if thrift.lean and self.device.type == "cuda" else thrift.layers)
