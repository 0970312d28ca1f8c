"""What each layer takes in memory, found by counting the tensors of its own code in a sketch of the model."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any
from weakref import finalize

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from qlora_kit.engine.anatomy import Anatomy
from qlora_kit.engine.shortcuts import Shared
from qlora_kit.engine.sketch import Call, Keeping, Manner, Sketch, single_run
from qlora_kit.engine.standins import stand_in, swapped
from qlora_kit.engine.wiring import Wiring
from qlora_kit.kernels.weighing import Weighing
from qlora_kit.weights.base import Base
from qlora_kit.weights.structure import decoder_layers

ROWS = 64


@dataclass(frozen=True)
class LayerCost:
    """In bytes for each row."""

    kept: int  # from the forward pass until the backward pass, its output included
    peak: int  # in either pass
    peak_without_mlp: int  # which can run in slices
    in_attention: int  # during attention's backward pass, but for that kernel's own scratch space
    on_routes: int = 0  # the part of `kept` that is for each token of a padded batch, and not for each row

    def keeping(self, more: int) -> "LayerCost":
        return replace(
            self, kept=self.kept + more, peak=self.peak + more, peak_without_mlp=self.peak_without_mlp + more
        )


class LiveBytes(TorchDispatchMode):
    """Counts all the tensors that are made inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, int] = {}
        self.peak = 0

    @property
    def now(self) -> int:
        return sum(self.storages.values())

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        given = {id(storage) for storage in _storages([arguments, options])}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.storages:
                self.storages[id(storage)] = storage.nbytes()
                finalize(storage, self.storages.pop, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def _storages(value: Any) -> list[torch.UntypedStorage]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [storage for item in value for storage in _storages(item)]
    return [value.untyped_storage()] if isinstance(value, Tensor) else []


def layer_costs(base: Base, anatomy: Anatomy | None, is_peft: bool = False) -> tuple[list[LayerCost], int]:
    """Of the packed path with that anatomy, or else of the model's own layers; and what their arguments take."""
    try:
        return _Meter(base, anatomy, is_peft).measure()
    except Exception:  # an unknown model may raise anything
        return _guessed_costs(base), 0


class _Meter:
    def __init__(self, base: Base, anatomy: Anatomy | None, is_peft: bool):
        self.sketch, self.anatomy = Sketch(base, Manner(base.dtype, is_peft=is_peft)), anatomy
        self.live, self.in_attention = LiveBytes(), 0

    def measure(self) -> tuple[list[LayerCost], int]:
        model, (stack, layers) = self.sketch.model, decoder_layers(self.sketch.model)
        kinds = [str(layer) for layer in layers]  # that lists the modules and their shapes
        first_of_kind = {kind: f"{stack}.{kinds.index(kind)}" for kind in kinds}
        forest = single_run(ROWS)
        forest.recur = self._recur  # type: ignore[method-assign]
        with Wiring(model, self.anatomy).installed(Shared(self._attend, forest)) if self.anatomy else nullcontext():
            calls = self.sketch.trace(first_of_kind.values(), list(range(ROWS)))
            costs = {kind: self._cost(name, calls[name]) for kind, name in first_of_kind.items()}
        given = {id(s): s.nbytes() for s in _storages([calls[f"{stack}.0"].arguments, calls[f"{stack}.0"].options])}
        return [costs[kind] for kind in kinds], sum(given.values()) // ROWS

    def _cost(self, name: str, call: Call) -> LayerCost:
        model = self.sketch.model
        mlps = [mlp for mlp in self.anatomy.rowwise if mlp.startswith(f"{name}.")] if self.anatomy else []
        with swapped([stand_in(model, mlp, _sliced_mlp) for mlp in mlps]):
            self._run(model.get_submodule(name), call)
        peak_without_mlp = self.live.peak
        kept = self._run(model.get_submodule(name), call)
        is_routed = not self.anatomy or any(
            m.startswith(f"{name}.") and m not in self.anatomy.shortcuts for m in self.anatomy.mixers
        )
        counts = kept, self.live.peak, peak_without_mlp, self.in_attention, kept if is_routed else 0
        return LayerCost(*(count // ROWS for count in counts))

    def _run(self, layer: nn.Module, call: Call) -> int:
        """Forward and backward. Returns the bytes that are kept in between."""
        x, *others = call.arguments
        # A layer may leave its keys in a mapping for later ones.
        options = {name: copy(value) if isinstance(value, Mapping) else value for name, value in call.options.items()}
        self.live, self.in_attention = LiveBytes(), 0
        with torch.enable_grad(), self.live:
            result = layer(x.detach().requires_grad_(), *others, **options)
            y = result if isinstance(result, Tensor) else result[0]
            kept, total = self.live.now, (2 * y).sum()  # so that the gradient that comes in is a whole tensor
            del result, y
            total.backward()
        return kept

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor:
        def note() -> None:
            self.in_attention = self.live.now

        y = q.new_zeros(*q.shape[:2], v.shape[2])
        return Keeping.apply(y, note, q, k, v, y)

    def _recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None) -> Tensor:
        """What it keeps for each chunk is counted apart, by `Footprint`."""
        return Keeping.apply(v.new_zeros(v.shape), None, q, k, v, g, *[beta] * (beta is not None))


def _sliced_mlp(x: Tensor) -> Tensor:
    """It keeps its input, and its slices' results stand beside their joined copy."""
    return Keeping.apply(torch.zeros_like(x), None, x).clone()


def _guessed_costs(base: Base) -> list[LayerCost]:
    """Twice the inputs and outputs of the layer's products, in float32."""
    costs = []
    for layer in decoder_layers(base.skeleton)[1]:
        kept = 2 * 4 * sum(sum(parameter.shape[-2:]) for parameter in layer.parameters() if parameter.dim() > 1)
        costs.append(LayerCost(kept, 2 * kept, 2 * kept, 0, kept))
    return costs
