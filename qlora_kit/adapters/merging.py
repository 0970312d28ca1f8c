"""A layer's weight with its adapter merged in, for export and for fast generation."""

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.adapters.applying import factors_of
from qlora_kit.adapters.token_rows import TokenRows


def merged_weight(module: nn.Module, frozen: Tensor) -> Tensor:
    """`module` is PEFT's layer, or one without an adapter. `frozen` is its dense weight, as [out, in]."""
    if isinstance(module, LoraLayer) and not module.disable_adapters:
        return factors_of(module).merged_into(frozen)
    if trained := TokenRows.of(module):
        return frozen.index_copy(0, trained.ids, trained.rows.detach().to(frozen.dtype))
    return frozen
