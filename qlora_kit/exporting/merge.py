"""The trained model's weights with the adapter merged in, one tensor at a time."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from qlora_kit.adapters.attaching import load_adapter, with_rows
from qlora_kit.adapters.merging import innermost, merged_bias, merged_weight
from qlora_kit.adapters.on_experts import is_on_stack, merged_expert
from qlora_kit.errors import UserError
from qlora_kit.models import ModelSource
from qlora_kit.weights.calibrated import Calibrated
from qlora_kit.weights.on_disk import Remembered
from qlora_kit.weights.stack_files import read_expert, stack_files
from qlora_kit.weights.stacks import Stack
from qlora_kit.weights.structure import decoder_layers
from qlora_kit.weights.supplier import Nearest, Supplier


def adapted_skeleton(model: ModelSource) -> torch.nn.Module:
    """Only the adapter's weights are real."""
    assert model.adapter
    skeleton = deepcopy(model.base.skeleton).requires_grad_(False)
    load_adapter(skeleton, model.base, model.adapter)
    return skeleton


class Merged:
    """Tensors go by the checkpoint's own names, so that whatever reads the base reads this."""

    def __init__(self, model: ModelSource, onto_original: bool, scratch: Path | None):
        """The adapter has learned to go with the rounded weights that training saw, so those are the default.

        Rounding is most of the work. Given a `scratch` folder, they are kept there for calibration and the check.
        """
        self.base = base = model.base
        self.dtype = torch.float16 if base.dtype == torch.float16 else torch.bfloat16
        self.rounds = base.to_4bit and not onto_original
        self.supplier: Supplier = Calibrated(base) if base.calibrated else Nearest(base)
        if scratch and not base.calibrated:
            self.supplier = Remembered(self.supplier, scratch)
        self.adapted = adapted_skeleton(model)
        self.vocabulary: int = self.adapted.config.get_text_config().vocab_size
        self.names = {key: name for name, key in base.keys.items()}  # each tensor's, in the model
        self.sources = {key: key for key in sorted(base.reader.names) if not base.is_litter(key)}
        self.ends = (base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings())
        adapted_ends = (self.adapted.get_input_embeddings(), self.adapted.get_output_embeddings())
        self.is_untied = base.is_tied and any(isinstance(end, LoraLayer | ModulesToSaveWrapper) for end in adapted_ends)
        if base.is_tied:
            self._place_tied_head()
        self.files = stack_files(base)
        self.stack_of_key = {key: name for name, file in self.files.items() for key in file.keys}
        self._rounded: tuple[str, Stack] | None = None  # the latest
        self.keys = list(self.sources)
        if self.files:  # so that a stack's experts come together
            self.keys.sort(key=lambda key: self.stack_of_key.get(key, key))
        self.layers = {
            key: name.removesuffix(".weight") for key, name in self.names.items() if name.endswith(".weight")
        }
        self._check_that_all_has_a_place()

    def _place_tied_head(self) -> None:
        """It has a tensor of its own only if the adapter has made it differ from the embeddings."""
        embedding, head = (f"{self.base.name_of(end)}.weight" for end in self.ends)
        key = self.base.keys.get(head, head)
        if self.is_untied:
            self.names[key], self.sources[key] = head, self.base.keys.get(embedding, key)
        elif embedding in self.base.keys:
            self.sources.pop(key, None)

    def _check_that_all_has_a_place(self) -> None:
        placed = set(self.layers.values())
        for name, module in self.adapted.named_modules():
            if is_on_stack(module) and f"{name.removesuffix('.base_layer')}.{module.parameter_name}" in self.files:
                continue
            if isinstance(module, LoraLayer) and (name not in placed or hasattr(module, "parameter_name")):
                raise UserError(f"Can't merge the adapter of {name}: the base has no tensor for that layer alone.")
            lacks_bias = f"{name}.bias" not in self.base.keys
            if isinstance(module, LoraLayer) and module.lora_bias.get("default") and lacks_bias:
                raise UserError(f"Can't merge the adapter of {name}: it has a bias, and the base's layer has none.")
        stack = decoder_layers(self.base.skeleton)[0]
        unplaced = [name for name in self.base.linears if name.startswith(stack) and name not in placed]
        unplaced += [name for name in self.base.stacks if name not in self.files]
        if self.rounds and unplaced:
            raise UserError(f"Can't find the checkpoint's tensor for {unplaced[0]}. Export with --onto original.")

    def tensors(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for key in keys:
            if key in self.stack_of_key:
                tensor = self._of_experts(key)
            else:
                tensor = self._merged(key) if key in self.names else self.base.reader.dense(key)
            is_wide = tensor.is_floating_point() and tensor.dim() > 1  # norms and biases cost nothing to keep exact
            is_cast = is_wide and (self.is_trained_with(key) or self.base.reader.is_encoded(key))
            yield key, (tensor.to(self.dtype) if is_cast else tensor).contiguous()

    def is_trained_with(self, key: str) -> bool:
        """The others, such as the towers', are carried over bit for bit."""
        name = self.names.get(key) or self.base.destinations.get(key, ("", False))[0]
        return bool(name) and self.base.is_text(name)

    def expert(self, name: str, number: int) -> Tensor:
        """One of a stack, as the model has it."""
        base, file, (module, _, part) = self.base, self.files[name], name.rpartition(".")
        if not (self.rounds and name in base.stacks):
            frozen = read_expert(base, file, number)
        else:
            if not self._rounded or self._rounded[0] != name:
                self._rounded = name, self.supplier.stack(name)
            frozen = self._rounded[1].dense([number])[0]
        return merged_expert(self.adapted.get_submodule(module), part, number, frozen).to(self.dtype)

    def _of_experts(self, key: str) -> Tensor:
        name = self.stack_of_key[key]
        file = self.files[name]
        if not file.fused:
            number, own = next((number, own) for number, own in enumerate(file.separate) if key in own)
            return self.expert(name, number).chunk(len(own))[own.index(key)].clone()
        return self.stack(name).mT if file.is_turned else self.stack(name)

    def stack(self, name: str) -> Tensor:
        stack = torch.empty(self.files[name].shape, dtype=self.dtype)
        for number in range(len(stack)):
            stack[number] = self.expert(name, number)
        return stack

    def _merged(self, key: str) -> Tensor:
        layer, _, part = self.names[key].rpartition(".")
        module, frozen = self.adapted, self.base.skeleton.get_submodule(layer)
        for child in layer.split(".") if layer else ():
            module = getattr(innermost(module), child)
        own = getattr(innermost(module), part)
        if self.rounds and layer in self.base.linears and own.is_meta and part == "weight":
            weight = self.supplier.linear(self.names[key]).dense()
        else:
            tensor = self.base.reader.dense(self.sources[key]) if own.is_meta else own.detach()
            if part != "weight":
                return merged_bias(module, tensor) if part == "bias" else tensor
            weight = tensor.T if isinstance(frozen, Conv1D) else tensor
        if frozen in self.ends and len(weight) != len(own):
            weight = with_rows(weight.to(self.base.dtype), len(own))
        weight = merged_weight(module, weight)
        return weight.T if isinstance(frozen, Conv1D) else weight
