"""The trained model's weights with the adapter merged in, one tensor at a time."""

import math
import re
from collections.abc import Iterator

import torch
from bitsandbytes.functional import dequantize_4bit
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from qlora_kit.errors import UserError
from qlora_kit.loaded import Stored
from qlora_kit.model.adapter import read_config, read_weights, trained_ids, with_new_rows
from qlora_kit.model.base import decoder_layers
from qlora_kit.model.loading import LEGACY_BUFFERS
from qlora_kit.model.quantizing import quantize

PARTS = re.compile(
    r"base_model\.model\.(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|token_adapter\.trainable_tokens_delta)"
)


class Merged:
    def __init__(self, model: Stored, onto_original: bool = False):
        """The adapter has learned to go with the rounded weights that training saw, so those are the default."""
        assert model.adapter
        self.base, self.lora = model.base, read_config(model.adapter)
        self.dtype = torch.float16 if model.base.dtype == torch.float16 else torch.bfloat16
        self.new_ids = trained_ids(self.lora)
        self.vocabulary = max([self.base.text_config.vocab_size, *(id_ + 1 for id_ in self.new_ids)])
        self.layers = {self.base.key(f"{name}.weight"): (name, m) for name, m in self.base.skeleton.named_modules()}
        self.ends = (self.base.skeleton.get_input_embeddings(), self.base.skeleton.get_output_embeddings())
        self.rounds = self.base.to_4bit and not onto_original
        self.adapters: dict[str, dict[str, Tensor]] = {}
        for name, tensor in read_weights(model.adapter).items():
            found = PARTS.fullmatch(name)
            if not found or not self.base.key(f"{found[1]}.weight"):
                if found and self._is_tied_head(found[1]) and "token_adapter" in name:
                    continue  # the embeddings carry these rows
                raise UserError(
                    f"Can't merge the adapter's {name}: it is no plain LoRA weight of a tensor in the base."
                )
            self.adapters.setdefault(found[1], {})[found[2].removesuffix(".weight").rpartition("_")[2]] = tensor.float()
        stack = decoder_layers(self.base.skeleton)[0]
        unplaced = [
            name for name in self.base.linears if name.startswith(stack) and not self.base.key(f"{name}.weight")
        ]
        if self.rounds and unplaced:
            raise UserError(f"Can't find the checkpoint's tensor for {unplaced[0]}. Export with --onto original.")

    def _is_tied_head(self, layer: str) -> bool:
        return self.base.text_config.tie_word_embeddings and self.base.skeleton.get_submodule(layer) is self.ends[1]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Under the checkpoint's own names, so that whatever reads the base reads this."""
        for key in sorted(self.base.checkpoint.names):
            layer, module = self.layers.get(key, ("", None))
            if key.endswith(LEGACY_BUFFERS) or (layer and self._is_tied_head(layer) and self._has_embeddings()):
                continue
            tensor = self.base.checkpoint.dense(key)
            if isinstance(module, Conv1D):
                tensor = self._merged(layer, tensor.T).T
            elif module in self.ends:
                tensor = self._merged(
                    layer, with_new_rows(tensor.to(self.base.dtype), self.vocabulary) if self.new_ids else tensor
                )
            elif layer:
                tensor = self._merged(layer, tensor)
            is_wide = tensor.is_floating_point() and tensor.dim() > 1  # norms and biases cost nothing to keep exact
            yield key, (tensor.to(self.dtype) if is_wide else tensor).contiguous()

    def _has_embeddings(self) -> bool:
        return any(module is self.ends[0] for key, (_, module) in self.layers.items() if key)

    def _merged(self, layer: str, weight: Tensor) -> Tensor:
        if self.rounds and layer in self.base.linears:
            weight = dequantize_4bit(*quantize(weight.to(self.base.dtype), self.base.quantization))
        parts = self.adapters.get(layer, {})
        if "delta" in parts:
            weight[self.new_ids] = parts["delta"].to(weight.dtype)
        if parts.keys() & {"A", "B"}:
            if not parts.keys() >= {"A", "B"}:
                raise UserError(f"The adapter has only half of its weights for {layer}.")
            a, b, patterns = parts["A"], parts["B"], self.lora.alpha_pattern
            alpha = patterns.get(get_pattern_key(patterns, layer), self.lora.lora_alpha)
            a, b = (b.T, a.T) if self.base.skeleton.get_submodule(layer) is self.ends[0] else (a, b)
            if (len(b), a.shape[1]) != weight.shape:
                raise UserError(f"The adapter's weights for {layer} don't have that layer's shape.")
            weight = weight.float().addmm_(b, a, alpha=alpha / (math.sqrt(len(a)) if self.lora.use_rslora else len(a)))
        return weight
