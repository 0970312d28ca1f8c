"""One matrix for each of a layer's experts, in a stored format. Any few of them can be decompressed by themselves."""

__lazy_modules__ = ["bitsandbytes.functional"]

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_blockwise
from torch import Tensor

from qlora_kit.kernels.experts import Decode
from qlora_kit.weights.quantized import Encoded, FourBit, QuantizedWeight


class Stack(QuantizedWeight):
    """It decodes to the layout of the model's own parameter."""

    count: int
    device: torch.device

    @abstractmethod
    def opened(self) -> AbstractContextManager[Decode]:
        """What all its experts need is made once, for as long as it is open."""

    def dense(self, experts: list[int] | None = None) -> Tensor:
        numbers = list(range(self.count)) if experts is None else experts
        with self.opened() as decode:
            return decode(numbers, torch.tensor(numbers, device=self.device))


class PlainStack(Stack):
    def __init__(self, weight: Tensor):
        self.weight, self.count, self.device = weight, len(weight), weight.device

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def opened(self) -> AbstractContextManager[Decode]:
        return nullcontext(lambda _, numbers: self.weight.index_select(0, numbers))


class FourBitStack(Stack):
    """The very bits that bitsandbytes gives for the whole stack."""

    def __init__(self, weight: FourBit):
        self.weight: Any = weight  # it may be sharded later
        self.count, self.device = weight.state.shape[0], weight.packed.device

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @contextmanager
    def opened(self) -> Iterator[Decode]:
        state = self.weight.state
        absmax = dequantize_blockwise(state.absmax, state.state2).add_(state.offset) if state.nested else state.absmax

        def decode(_: list[int], numbers: Tensor) -> Tensor:
            packed, own = (part.view(self.count, -1).index_select(0, numbers) for part in (whole.packed, absmax))
            shape = torch.Size([len(numbers) * state.shape[1], state.shape[2]])
            some = QuantState(own.flatten(), shape, state.code, state.blocksize, state.quant_type, state.dtype)
            return FourBit(packed.view(-1, 1), some).dense().view(-1, *state.shape[1:])

        with self.weight.whole() as whole:
            yield decode


class SeparateStack(Stack):
    """Each expert's own weights, such as its gate and up, which are decoded one by one and stacked by their rows."""

    def __init__(self, pieces: list[list[QuantizedWeight]], is_turned: bool, device: torch.device):
        self.pieces, self.is_turned, self.count, self.device = pieces, is_turned, len(pieces), device

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for own in self.pieces for piece in own)

    def opened(self) -> AbstractContextManager[Decode]:
        def decode(numbers: list[int], _: Tensor) -> Tensor:
            rows = torch.cat([piece.dense() for number in numbers for piece in self.pieces[number]])
            return _as_experts(rows, len(numbers), self.is_turned)

        return nullcontext(decode)

    def joined(self) -> Stack:
        """Faster, if the format decodes several pieces as one tall matrix. With a scale for each tensor, it can't."""
        with suppress(AttributeError, RuntimeError, ValueError, IndexError):
            joined, some = JoinedStack(self), [self.count - 1, 0]
            if torch.equal(joined.dense(some), self.dense(some)):
                return joined
        return self


class JoinedStack(Stack):
    def __init__(self, separate: SeparateStack):
        self.is_turned, self.count, self.device = separate.is_turned, separate.count, separate.device
        pieces: list[Any] = [piece for own in separate.pieces for piece in own]
        tensors = dict(pieces[0].tensors)
        self.decode, self.shape = pieces[0].decode, tensors.pop("weight_shape", None)
        if self.shape is not None:
            self.shape = self.shape * torch.tensor([len(separate.pieces[0]), 1])  # of one expert
        if any(tensor.dim() < 2 or tensor.numel() == 1 for tensor in tensors.values()):
            raise ValueError("a scale for the whole tensor")
        self.dtypes = {part: tensor.dtype for part, tensor in tensors.items()}
        self.tensors = {  # as bytes, since few operations take FP8
            part: torch.cat([piece.tensors[part].view(torch.uint8) for piece in pieces]).unflatten(0, (self.count, -1))
            for part in tensors
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def opened(self) -> AbstractContextManager[Decode]:
        def decode(_: list[int], numbers: Tensor) -> Tensor:
            some = {n: t.index_select(0, numbers).flatten(0, 1).view(self.dtypes[n]) for n, t in self.tensors.items()}
            if self.shape is not None:
                some["weight_shape"] = self.shape * torch.tensor([len(numbers), 1])
            return _as_experts(Encoded(some, self.decode).dense(), len(numbers), self.is_turned)

        return nullcontext(decode)


def _as_experts(rows: Tensor, count: int, is_turned: bool) -> Tensor:
    experts = rows.unflatten(0, (count, -1))
    return experts.mT if is_turned else experts
