"""A layer's weight with its adapter merged in, for export and for fast generation."""

from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from qlora_kit.adapters.applying import factors_of, magnitudes_of
from qlora_kit.adapters.token_rows import TokenRows
from qlora_kit.errors import UserError


def merged_weight(module: nn.Module, frozen: Tensor) -> Tensor:
    """`module` is PEFT's layer, or one without an adapter. `frozen` is its dense weight, as [out, in]."""
    if isinstance(module, LoraLayer) and not module.disable_adapters:
        weight = factors_of(module).merged_into(frozen)
        return _with_magnitudes(module, weight) if module.lora_variant else weight
    if trained := TokenRows.of(module):
        return frozen.index_copy(0, trained.ids, trained.rows.detach().to(frozen.dtype))
    return frozen


def _with_magnitudes(layer: LoraLayer, weight: Tensor) -> Tensor:
    """DoRA learns the length of each output's weights apart from their direction."""
    if (magnitudes := magnitudes_of(layer)) is None:
        raise UserError(f"An adapter of the kind {type(layer.lora_variant['default']).__name__} can't be merged.")
    inputs = 0 if "default" in layer.lora_embedding_A else 1  # an embedding's are its tokens
    return weight.float() * (magnitudes.detach().unsqueeze(inputs) / weight.float().norm(dim=inputs, keepdim=True))


def merged_bias(module: nn.Module, frozen: Tensor) -> Tensor:
    if isinstance(module, LoraLayer) and module.lora_bias.get("default"):
        return frozen + module.scaling["default"] * module.lora_B["default"].bias.detach()
    return frozen


def innermost(module: nn.Module) -> nn.Module:
    """The plain module that holds the weights which are in use, inside any of PEFT's."""
    if isinstance(module, ModulesToSaveWrapper):
        return module.modules_to_save["default"]
    if isinstance(module, TrainableTokensWrapper):
        return module.token_adapter.base_layer
    return module.get_base_layer() if isinstance(module, LoraLayer) else module
