"""The trained model's weights with the adapter merged in, one tensor at a time."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from qlora_kit.adapters.applying import is_plain_lora
from qlora_kit.adapters.attaching import load_adapter, with_new_rows
from qlora_kit.adapters.merging import merged_weight
from qlora_kit.errors import UserError
from qlora_kit.models import ModelSource
from qlora_kit.weights.base import decoder_layers
from qlora_kit.weights.loading import LEGACY_BUFFERS
from qlora_kit.weights.rounding import quantize


class Merged:
    """Tensors go by the checkpoint's own names, so that whatever reads the base reads this."""

    def __init__(self, model: ModelSource, onto_original: bool = False):
        """The adapter has learned to go with the rounded weights that training saw, so those are the default."""
        assert model.adapter
        self.base = base = model.base
        self.dtype = torch.float16 if base.dtype == torch.float16 else torch.bfloat16
        self.rounds = base.to_4bit and not onto_original
        self.adapted = deepcopy(base.skeleton).requires_grad_(False)  # only the adapter's weights will be real
        load_adapter(self.adapted, base, model.adapter)
        self.vocabulary: int = self.adapted.config.get_text_config().vocab_size
        self.layers = {key: name.removesuffix(".weight") for name, key in base.keys.items() if name.endswith(".weight")}
        self.ends = (base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings())
        self.keys = sorted(key for key in base.reader.names if not key.endswith(LEGACY_BUFFERS))
        stored_ends = [key for key, layer in self.layers.items() if base.skeleton.get_submodule(layer) in self.ends]
        if base.text_config.tie_word_embeddings and len(stored_ends) == 2:
            self.keys.remove(next(key for key in stored_ends if self._frozen(key) is self.ends[1]))
        self._check_that_all_has_a_place()

    def _check_that_all_has_a_place(self) -> None:
        placed = set(self.layers.values())
        for name, module in self.adapted.named_modules():
            is_mergeable = not isinstance(module, LoraLayer) or (is_plain_lora(module) and name in placed)
            if not is_mergeable or hasattr(module, "modules_to_save"):
                raise UserError(f"Can't merge the adapter of {name}: it is no plain LoRA on a tensor in the base.")
        stack = decoder_layers(self.base.skeleton)[0]
        unplaced = [name for name in self.base.linears if name.startswith(stack) and name not in placed]
        if self.rounds and unplaced:
            raise UserError(f"Can't find the checkpoint's tensor for {unplaced[0]}. Export with --onto original.")

    def _frozen(self, key: str) -> torch.nn.Module:
        return self.base.skeleton.get_submodule(self.layers[key])

    def size(self, key: str) -> int:
        """About, in bytes."""
        shape = self._frozen(key).weight.shape if key in self.layers else self.base.reader.stored_shape(key)
        return math.prod(shape) * self.dtype.itemsize

    def tensors(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for key in keys:
            tensor = self.base.reader.dense(key)
            if key in self.layers and isinstance(self._frozen(key), Conv1D):
                tensor = self._merged(key, tensor.T).T
            elif key in self.layers:
                tensor = self._merged(key, tensor)
            is_wide = tensor.is_floating_point() and tensor.dim() > 1  # norms and biases cost nothing to keep exact
            yield key, (tensor.to(self.dtype) if is_wide else tensor).contiguous()

    def _merged(self, key: str, weight: Tensor) -> Tensor:
        layer = self.layers[key]
        if self.rounds and layer in self.base.linears:
            weight = quantize(weight.to(self.base.dtype), self.base.quantization).dense()
        if self._frozen(key) in self.ends and len(weight) < self.vocabulary:
            weight = with_new_rows(weight.to(self.base.dtype), self.vocabulary)
        return merged_weight(self.adapted.get_submodule(layer), weight)
