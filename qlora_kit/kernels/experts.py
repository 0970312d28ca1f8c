"""A layer's experts with their adapters, for any family.

    y = the sum, over a token's experts, of down(w act(up(x)))

The experts that have tokens are sorted by how many, and cut into batches. A batch is padded to its fullest expert's
rows, so it is one batched product on any device and in any number format. Only its weights are decompressed, and the
backward pass decompresses them again. A token's place in one expert's rows is a slot. Padding has a weight w of zero.

The counts are read back once for each layer, which is the only wait for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from qlora_kit.backend import Backend, backend_of
from qlora_kit.kernels.linear import Factors, Kept, Projection, add_gradient, backward_of, forward_of

Decode = Callable[[list[int], Tensor], Tensor]  # some experts' weights, from their numbers on the host and the device
ALIGN = 16  # rows


@dataclass
class Stacked:
    """One projection of all the experts."""

    opened: Callable[[], AbstractContextManager[Decode]]
    is_transposed: bool  # so that it decodes to [experts, in, out]
    bias: Tensor | None = None
    factors: Factors | None = None  # as PEFT has them: A is [experts x rank, in], and B is [out, rank x experts]


@dataclass
class Experts:
    count: int
    elements: int  # of one expert's larger matrix
    up: Stacked
    activation: Callable[[Tensor], Tensor]
    down: Stacked


def by_expert(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Views of PEFT's factors, as [experts, rank, in] and [experts, out, rank]."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def mix(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """x is [tokens, width]. `chosen` has the numbers of each token's experts, and `weights` what each counts for."""
    weights = weights.to(x.dtype)
    trained = [part.factors.a for part in (experts.up, experts.down) if part.factors]  # so that autograd comes back
    y = _Mix.apply(x, weights, Routing(chosen, experts), experts, torch.is_grad_enabled(), *trained)
    if experts.down.bias is None:
        return y
    return torch.addmm(y, weights.new_zeros(len(x), experts.count).scatter_add(1, chosen, weights), experts.down.bias)


class Batch(NamedTuple):
    experts: slice  # of those in use, fullest first
    slots: slice
    rows: int  # for each of its experts

    def of(self, by_slot: Tensor) -> Tensor:
        return by_slot[self.slots].unflatten(0, (-1, self.rows))


def cut_into_batches(counts: list[int], elements: int, tokens: int, backend: Backend) -> list[Batch]:
    """`counts` are each expert's tokens, falling."""
    needed = [padded_rows(count, backend) for count in counts]
    most_slots = max(tokens, backend.slice_rows)  # about what one expert may need anyway
    batches, first, start = [], 0, 0
    while first < len(counts):
        rows, end = needed[first], first + 1
        while end < min(len(counts), first + experts_at_a_time(backend, elements)):
            slots = rows * (end + 1 - first)
            if slots > most_slots or sum(needed[first : end + 1]) < (1 - backend.expert_padding) * slots:
                break
            end += 1
        batches.append(Batch(slice(first, end), slice(start, start + rows * (end - first)), rows))
        first, start = end, batches[-1].slots.stop
    return batches


def experts_at_a_time(backend: Backend, elements: int) -> int:
    return max(1, backend.expert_elements // elements)


def padded_rows(count: int, backend: Backend) -> int:
    """A CPU compiles a kernel for each shape, in more time than a product takes. So it gets few shapes."""
    step = max(ALIGN, 2 ** (count.bit_length() - 1) // backend.shapes_in_octave)
    return count if count <= 2 else count + -count % step


def read_counts(sorted_experts: Tensor, count: int) -> np.ndarray:
    """Each expert's tokens. On a GPU, `bincount` would wait twice more."""
    starts = torch.searchsorted(sorted_experts, torch.arange(count + 1, device=sorted_experts.device))
    return np.diff(starts.cpu().numpy())


class Routing:
    def __init__(self, chosen: Tensor, experts: Experts):
        backend, (tokens, active) = backend_of(chosen.device), chosen.shape
        sorted_experts, order = chosen.flatten().long().sort(stable=True)
        counts = read_counts(sorted_experts, experts.count)
        if counts.sum() != chosen.numel():
            raise NotImplementedError("its router chooses experts that the layer doesn't have")
        self.used: list[int] = np.argsort(-counts, stable=True)[: np.count_nonzero(counts)].tolist()
        self.batches = cut_into_batches(counts[self.used].tolist(), experts.elements, tokens, backend)

        shifts = counts - counts.cumsum()  # from a choice's place among the sorted ones to its slot
        shifts[self.used] += [slot for b in self.batches for slot in range(b.slots.start, b.slots.stop, b.rows)]
        self.numbers, shift = backend.upload(np.array([*self.used, *shifts])).split([len(self.used), len(shifts)])
        sorted_slots = torch.arange(len(order), device=order.device) + shift[sorted_experts]
        self.slots = torch.empty_like(order).scatter_(0, order, sorted_slots).view(tokens, active)
        self.tokens = order.new_zeros(self.batches[-1].slots.stop).scatter_(0, sorted_slots, order // active)

    def rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, self.tokens[batch.slots]).unflatten(0, (-1, batch.rows))

    def by_slot(self, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(self.tokens)).scatter_(0, self.slots.flatten(), weights.flatten())[:, None]

    def by_token(self, by_slot: Tensor) -> Tensor:
        """Summed in float32 and in a fixed order, which `index_add` is not."""
        return embedding_bag(self.slots, by_slot, mode="sum")


@contextmanager
def _projections(
    stacked: Stacked, experts: Experts, routing: Routing, dtype: torch.dtype, with_gradients: bool = False
) -> Iterator[Callable[[Batch], list[Projection]]]:
    """Gives each batch's part of the stack. The adapters of the experts in use are gathered once, and so are their
    gradients returned."""
    factors, numbers = stacked.factors, routing.numbers
    if factors:
        used = [each.index_select(0, numbers).to(dtype) for each in by_expert(factors.a, factors.b, experts.count)]
        gradients = [torch.zeros_like(each) for each in used] if with_gradients else []

    def of_batch(decode: Decode, batch: Batch) -> list[Projection]:
        def weight(dtype: torch.dtype) -> Tensor:
            dense = decode(routing.used[batch.experts], numbers[batch.experts]).to(dtype)
            return dense.mT if stacked.is_transposed else dense

        projection = Projection(weight)
        if stacked.bias is not None and stacked is experts.up and not with_gradients:  # `mix` adds the other
            projection.bias = stacked.bias[numbers[batch.experts], None]
        if factors:
            own = [each[batch.experts] for each in used]
            for factor, gradient in zip(own, gradients, strict=False):
                factor.grad = gradient[batch.experts]
            projection.factors = Factors(own[0], own[1], factors.scale)
        return [projection]

    with stacked.opened() as decode:
        yield lambda batch: of_batch(decode, batch)
    if factors and with_gradients:
        whole = [torch.zeros_like(factor, dtype=dtype) for factor in (factors.a, factors.b)]
        for view, gradient in zip(by_expert(whole[0], whole[1], experts.count), gradients, strict=True):
            view.index_copy_(0, numbers, gradient)
        add_gradient(factors.a, whole[0], 1)
        add_gradient(factors.b, whole[1], 1)


class _Mix(torch.autograd.Function):
    """For each slot it keeps what `up` gives, and the adapters' x A'."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routing: Routing, experts: Experts, keeps: bool, *_: Any) -> Any:
        weights, y, saved = routing.by_slot(weights), x.new_empty(len(routing.tokens), x.shape[1]), []
        with (
            _projections(experts.up, experts, routing, x.dtype) as up,
            _projections(experts.down, experts, routing, x.dtype) as down,
        ):
            for batch in routing.batches:
                (inner,), of_up = forward_of(routing.rows(x, batch), up(batch))
                (result,), of_down = forward_of(experts.activation(inner) * batch.of(weights), down(batch))
                batch.of(y).copy_(result)
                saved += [inner, of_up.low, of_down.low] if keeps else []
        ctx.routing, ctx.experts = routing, experts
        ctx.save_for_backward(x, weights, *saved)
        return routing.by_token(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        routing, experts, (x, weights, *saved) = ctx.routing, ctx.experts, ctx.saved_tensors
        dx, dweights = x.new_empty(len(routing.tokens), x.shape[1]), torch.empty_like(weights)
        with (
            _projections(experts.up, experts, routing, x.dtype, with_gradients=True) as up,
            _projections(experts.down, experts, routing, x.dtype, with_gradients=True) as down,
        ):
            for batch, inner, low_up, low_down in zip(routing.batches, *(saved[i::3] for i in range(3)), strict=True):
                with torch.enable_grad():  # the activation is the family's own, so autograd differentiates it
                    leaves = inner.detach().requires_grad_(), batch.of(weights).detach().requires_grad_()
                    active = experts.activation(leaves[0]) * leaves[1]
                dactive = _backward(active.detach(), down(batch), low_down, routing.rows(dy, batch))
                dinner, dweight = torch.autograd.grad(active, leaves, dactive)
                batch.of(dweights).copy_(dweight)
                rows = routing.rows(x, batch) if experts.up.factors else None
                batch.of(dx).copy_(_backward(rows, up(batch), low_up, dinner))
        return routing.by_token(dx), dweights[routing.slots, 0], *[None] * (len(ctx.needs_input_grad) - 2)


def _backward(x: Tensor | None, group: list[Projection], low: Tensor | None, dy: Tensor) -> Tensor:
    factors = group[0].factors
    return backward_of(x, group, Kept(factors.a, low, [factors.b]) if factors else Kept(None, None, []), [dy])
