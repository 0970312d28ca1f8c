"""Where a model's parameters lie in a GGUF file, and how they differ there."""

import re
from collections.abc import Sequence

import gguf
from torch import Tensor, nn

from qlora_kit.errors import UserError
from qlora_kit.weights.gguf import CONVERTER
from qlora_kit.weights.gguf.families import FAMILIES, Order
from qlora_kit.weights.structure import decoder_of

RENAMED = {  # to what the `gguf` package knows
    "dt_bias": "dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.gate.weight",
}


class Layout:
    def __init__(self, skeleton: nn.Module):
        self.config = config = skeleton.config.get_text_config()
        family, settings = FAMILIES.get(config.model_type), vars(config)
        if not family or family.activation not in (settings.get("hidden_act"), settings.get("hidden_activation")):
            raise UserError(f"GGUF export covers {', '.join(FAMILIES)}, not {config.model_type}. {CONVERTER}")
        self.family, self.decoder = family, decoder_of(skeleton)
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        names = {module: name for name, module in skeleton.named_modules()}
        self._renamed = {names[self.decoder]: "model", names[skeleton.get_output_embeddings()]: "lm_head"} | RENAMED

    def names(self, parameter: str) -> list[str]:
        """Several for a stack whose experts are each a gate above an up."""
        if found := re.search(r"(\d+)\.\w+\.experts\.(\w+)_proj$", parameter):
            return [f"blk.{found[1]}.ffn_{part}_exps.weight" for part in found[2].split("_")]
        own = parameter
        for old, new in self._renamed.items():
            own = own.replace(old, new, 1)
        name = self._names.get_name(own, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise UserError(f"GGUF has no place for the tensor {parameter}. {CONVERTER}")
        return [name]

    def order(self, name: str, shape: Sequence[int]) -> Order | None:
        return self.family.order(name, shape, self.config) if self.family.order else None

    def in_files_order(self, name: str, tensor: Tensor) -> Tensor:
        order = self.order(name, tensor.shape)
        return tensor.index_select(order.axis, order.places.to(tensor.device)) if order else tensor

    def in_models_order(self, name: str, tensor: Tensor) -> Tensor:
        order = self.order(name, tensor.shape)
        return tensor.index_select(order.axis, order.places.argsort().to(tensor.device)) if order else tensor

    def to_file(self, name: str, tensor: Tensor) -> Tensor:
        for change in self.family.changes:
            tensor = change.to_file(tensor.float()) if re.search(change.pattern, name) else tensor
        return self.in_files_order(name, tensor)

    def to_model(self, name: str, tensor: Tensor) -> Tensor:
        tensor = self.in_models_order(name, tensor)
        for change in self.family.changes:
            tensor = change.to_model(tensor.float()) if re.search(change.pattern, name) else tensor
        return tensor
