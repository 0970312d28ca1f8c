"""How a model's layers are put together, as seen in a sketch of it.

A shortcut is accepted for a module if, in float32, it hands every linear layer and the attention the same tensors as
the module does, and returns the same. The probe then checks the whole path on the real weights.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qlora_kit.engine.shortcuts import GatedMlp, RmsNorm, RotaryAttention, Shared, Shortcut
from qlora_kit.engine.sketch import Call, HollowLinear, Manner, Sketch, made_up
from qlora_kit.engine.standins import attending
from qlora_kit.kernels.attention import Heads
from qlora_kit.kernels.elementwise import Activation
from qlora_kit.weights.base import Base

MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


@dataclass(frozen=True)
class Anatomy:
    """Modules are given by their names."""

    heads: frozenset[Heads] = frozenset()  # each kind of attention that its layers have
    rowwise: tuple[str, ...] = ()  # MLPs, which treat each row alone
    last_mlp: str | None = None  # the last layer's, whose results matter only for the rows that are scored
    same_input: tuple[tuple[str, ...], ...] = ()  # linear layers that read one tensor
    shortcuts: dict[str, Shortcut] = field(default_factory=dict)

    def without_shortcuts(self) -> "Anatomy":
        return Anatomy(self.heads, self.rowwise)


_known: WeakKeyDictionary[Base, Anatomy] = WeakKeyDictionary()


def anatomy_of(base: Base) -> Anatomy:
    if base not in _known:
        _known[base] = Anatomy()
        with suppress(Exception):  # an unknown model may raise anything. It then gets no shortcuts, and is slower.
            _known[base] = _study(base)
    return _known[base]


class _Observer:
    """Stands in for attention, and notes what it and the linear layers are given."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.settings: tuple[float, int | None, float | None] | None = None
        self.heads: set[Heads] = set()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        self.tensors |= {"q": q, "k": k, "v": v}
        self.settings = scale, window, cap
        self.heads.add(Heads.of(q, k, v, window, cap))
        return made_up((*q.shape[:2], v.shape[2]), q.dtype)

    def watch(self, module: nn.Module, run: Callable[[], Any]) -> tuple[dict[str, Tensor], Any]:
        def note(name: str, linear: nn.Module, arguments: tuple[Tensor]) -> None:
            self.tensors[name] = arguments[0].flatten(0, -2)

        self.tensors, self.settings = {}, None
        with ExitStack() as stack, torch.no_grad():
            for name, child in module.named_modules():
                if isinstance(child, HollowLinear):
                    stack.enter_context(child.register_forward_pre_hook(partial(note, name)))
            result = run()
        if isinstance(result, tuple):
            return self.tensors | {f"first of {len(result)}": result[0]}, self.settings
        return self.tensors | {"result": result}, self.settings


def _study(base: Base) -> Anatomy:
    sketch, observer = Sketch(base, Manner(torch.float32, has_values=True)), _Observer()
    inside = set(sketch.decoder.modules())
    modules = {name: module for name, module in sketch.model.named_modules() if module in inside}
    with attending(sketch.configs, observer.attend):
        calls = sketch.trace(modules, [0, 1, 2, sketch.last_position])  # some attention changes far into a text
        heads = frozenset(kind._replace(backend=base.backend, dtype=base.dtype) for kind in observer.heads)
        shortcuts = {name: _find_shortcut(modules[name], call, observer) for name, call in calls.items()}

    readers = defaultdict(list)
    for name, call in calls.items():
        if isinstance(modules[name], HollowLinear) and name.startswith(f"{sketch.stack}."):
            readers[name.rpartition(".")[0], id(call.arguments[0])].append(name)
    layers = [f"{sketch.stack}.{index}" for index in range(len(modules[sketch.stack]))]
    mlps = [f"{layer}.{name}" for layer in layers for name in MLP_NAMES if _is_rowwise(calls.get(f"{layer}.{name}"))]
    return Anatomy(
        heads=heads,
        rowwise=tuple(mlps),
        last_mlp=next((name for name in mlps if name.startswith(f"{layers[-1]}.")), None),
        same_input=tuple(tuple(names) for names in readers.values() if len(names) > 1),
        shortcuts={name: shortcut for name, shortcut in shortcuts.items() if shortcut},
    )


def _is_rowwise(call: Call | None) -> bool:
    if not call or len(call.arguments) != 1 or call.options or not isinstance(call.result, Tensor):
        return False
    return call.result.dim() == 3 and call.result.shape == call.arguments[0].shape


def _find_shortcut(module: nn.Module, call: Call, observer: _Observer) -> Shortcut | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (eps or hasattr(module, "gate_proj") or hasattr(module, "q_proj")):
        return None
    tensors, settings = observer.watch(module, lambda: module(*call.arguments, **call.options))
    candidates: list[Any]
    if settings:
        scale, window, cap = settings
        candidates = [RotaryAttention(scale, bool(window), cap)]
    elif eps:
        candidates = [RmsNorm(eps, adds_one=False), RmsNorm(eps, adds_one=True)]
    else:
        candidates = [GatedMlp(activation) for activation in get_args(Activation)]
    for shortcut in candidates:
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):  # it has other parts, or other shapes
            run = partial(shortcut, module, Shared(observer.attend), *call.arguments, **call.options)
            got, got_settings = observer.watch(module, run)
            if got_settings == settings and _are_same(got, tensors):
                return shortcut
    return None


def _are_same(got: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    return got.keys() == expected.keys() and all(
        got[name].shape == tensor.shape and torch.allclose(got[name], tensor, rtol=1e-4, atol=1e-3)
        for name, tensor in expected.items()
    )
