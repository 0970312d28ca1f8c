"""The memory that one forward and backward pass takes, beyond the weights, worked out from the model's shape."""

from dataclasses import dataclass

import torch

from qlora_kit.model.attention import TILE
from qlora_kit.model.base import Base, decoder_layers
from qlora_kit.model.head import chunk_rows
from qlora_kit.model.recompute import Thrift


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
        tile = TILE[base.device.type] * (size * q // kv if is_cuda else 2 * 4 * heads)
        wide = size if is_cuda else 4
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
            attention_work=size * (d + q) + wide * (2 * q + 2 * kv) + 8 * kv + tile,
            mlp_work=size * (2 * d + 2 * inner),
            logits=config.vocab_size * (3 * copied if path == "stock" else copied if is_cuda else size),
            all_logits=config.vocab_size * size * 3 if path == "stock" else 0,
            weight=largest + trains_tokens * 2 * size * d * config.vocab_size,
        )

    def bytes(self, rows: int, thrift: Thrift, scored: int | None = None) -> int:
        scored = rows if scored is None else scored
        mlp_rows = -(-rows // max(1, thrift.slices))
        head = min(scored, chunk_rows(self.vocabulary, self.device, thrift.lean)) * self.logits
        head += scored * (self.all_logits + 4 * self.hidden)
        work = self.weight + max(rows * self.attention_work - mlp_rows * self.mlp, mlp_rows * self.mlp_work)
        inputs = 1 if thrift.lean and self.device.type == "cuda" else thrift.layers
        kept = (self.layers - thrift.layers) * rows * (self.attention + self.mlp)
        recomputing = rows * self.attention + mlp_rows * self.mlp + work if thrift.layers else 0
        return inputs * rows * self.hidden + max(kept + max(head, work), recomputing)
