"""Whole tensors that another trainer's adapter brings in place of the base's, such as changed embeddings or biases."""

__lazy_modules__ = ["peft"]

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from peft import PeftModel
from torch import Tensor, nn


@dataclass
class _Replacement:
    key: str  # in the adapter's file
    holders: list[tuple[nn.Module, str]]  # several, if the tensor is tied
    of_base: nn.Parameter
    of_adapter: nn.Parameter

    def use(self, parameter: nn.Parameter) -> None:
        for module, name in self.holders:
            module.register_parameter(name, parameter)


class OwnWeights:
    """The base's tensors are kept on the host, so that it can still be scored as it is."""

    def __init__(self, tuned: PeftModel, weights: dict[str, Tensor]):
        """PEFT saves these under the parameter's whole name, and all others without the adapter's name."""
        self.replacements: list[_Replacement] = []
        parameters = dict(tuned.named_parameters(remove_duplicate=False))
        for key in [key for key in weights if key in parameters and parameters[key].shape == weights[key].shape]:
            old = parameters[key]
            names = [name.rpartition(".") for name, parameter in parameters.items() if parameter is old]
            holders = [(tuned.get_submodule(module), name) for module, _, name in names]
            if tied := next((other for other in self.replacements if other.of_base is old), None):
                new = tied.of_adapter
            elif old.is_meta:
                new = nn.Parameter(weights[key], False)
            else:
                new = nn.Parameter(weights[key].to(old.device, old.dtype), old.requires_grad)
                old.requires_grad_(False).data = old.data.cpu()
            self.replacements.append(_Replacement(key, holders, old, new))
            self.replacements[-1].use(new)

    def tensors(self) -> dict[str, Tensor]:
        return {each.key: each.of_adapter.detach().to("cpu", copy=True) for each in self.replacements}

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        for each in self.replacements:
            each.use(nn.Parameter(each.of_base.to(each.of_adapter.device), False))
        try:
            yield
        finally:
            for each in self.replacements:
                each.use(each.of_adapter)
