"""Where the weights of linear layers and experts come from."""

from abc import ABC, abstractmethod

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from qlora_kit.errors import UserError
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import FourBit, QuantizedWeight
from qlora_kit.weights.rounding import quantize
from qlora_kit.weights.stack_files import in_4bit, read_expert, stack_files
from qlora_kit.weights.stacks import Stack


class Supplier(ABC):
    """Names are those of the model's parameters."""

    def has(self, name: str) -> bool:
        """Any other is loaded in the ordinary way."""
        return True

    @abstractmethod
    def linear(self, name: str) -> QuantizedWeight: ...

    @abstractmethod
    def stack(self, name: str) -> Stack: ...


class Nearest(Supplier):
    """What loading gives by default."""

    def __init__(self, base: Base):
        self.base, self.files = base, stack_files(base)

    def linear(self, name: str) -> FourBit:
        return nearest(self.base, read_linear(self.base, name))

    def stack(self, name: str) -> Stack:
        base, file = self.base, self.files[name]
        experts = (read_expert(base, file, number) for number in range(file.shape[0]))
        return in_4bit(base, experts, file.shape, base.backend.device)


def nearest(base: Base, weight: Tensor) -> FourBit:
    return quantize(weight.to(base.backend.device, base.rounded_to).to(base.dtype), base.quantization)


def read_linear(base: Base, name: str) -> Tensor:
    """The checkpoint's own weight for that parameter: dense, on the host, and [out, in]."""
    layer, weight = base.linears[name.removesuffix(".weight")], base.reader.dense(base.keys[name])
    if weight.shape != layer.weight.shape:
        raise UserError(f"{base.keys[name]} in '{base.repo.name}' doesn't have the shape that its config gives.")
    return weight.T if isinstance(layer, Conv1D) else weight
