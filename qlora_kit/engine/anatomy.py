"""How a model's layers are put together, as seen in a sketch of it.

A shortcut is accepted for a module if, in float32, it hands every linear layer and the attention the same tensors as
the module does, and returns the same. The probe then checks the whole path on the real weights.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qlora_kit.engine.ending import Ending
from qlora_kit.engine.mixers import mixer_shortcuts, mixers_of
from qlora_kit.engine.shortcuts import GatedMlp, RmsNorm, RotaryAttention, Shared, Shortcut
from qlora_kit.engine.sketch import Call, HollowLinear, Manner, Sketch, made_up, single_run
from qlora_kit.engine.standins import attending
from qlora_kit.engine.windows import windows_of
from qlora_kit.kernels.attention import Heads
from qlora_kit.kernels.elementwise import Activation
from qlora_kit.kernels.mixers import States
from qlora_kit.kernels.weighing import Weighing
from qlora_kit.weights.base import Base

MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe")
POSITIONS = range(6)  # and one more: further than a convolution reaches, and no likely count of anything else


@dataclass(frozen=True)
class Anatomy:
    """Modules are given by their names."""

    heads: frozenset[Heads] = frozenset()  # each kind of attention that its layers have
    windows: dict[str, str | None] = field(default_factory=dict)
    mixers: tuple[str, ...] = ()  # modules that carry state from token to token
    states: dict[str, States] = field(default_factory=dict)  # of those whose shortcut has a recurrence
    rowwise: tuple[str, ...] = ()  # MLPs, which treat each row alone
    last_mlp: str | None = None  # the last layer's, whose results matter only for the rows that are scored
    same_input: tuple[tuple[str, ...], ...] = ()  # linear layers that read one tensor
    shortcuts: dict[str, Shortcut] = field(default_factory=dict)
    ending: Ending | None = None
    misfit: str | None = None  # why the packed path may be wrong for it in a way that a short probe can't show

    def without_shortcuts(self) -> "Anatomy":
        return replace(self, last_mlp=None, same_input=(), shortcuts={}, states={})


_known: WeakKeyDictionary[Base, Anatomy] = WeakKeyDictionary()


def anatomy_of(base: Base) -> Anatomy:
    if base not in _known:
        _known[base] = Anatomy(misfit="its layers could not be studied")
        with suppress(Exception):  # an unknown model may raise anything. It is then slower.
            _known[base] = _study(base)
    return _known[base]


def ending_of(model: nn.Module, base: Base) -> Ending:
    """Of the model itself, which takes a pass over its weights, only if its sketch doesn't run."""
    return anatomy_of(base).ending or Ending.of(model, base.backend.device)


class _Counting(TorchFunctionMode):
    """Notices a layer that numbers the rows itself. In a pack those are not positions, and it may show only far in."""

    def __init__(self, rows: int):
        super().__init__()
        self.rows, self.has_counted = rows, False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        self.has_counted |= function is torch.arange and len(result) == self.rows
        return result


def _counts_rows(module: nn.Module, call: Call) -> bool:
    with _Counting(len(POSITIONS) + 1) as counting, torch.no_grad():
        module(*call.arguments, **call.options)
    return counting.has_counted


class _Observer:
    """Stands in for attention, and notes what it and the linear layers are given."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.settings: tuple[float, int | None, float | None, bool] | None = None
        self.heads: set[Heads] = set()
        self.states: States | None = None
        self.forest = single_run(len(POSITIONS) + 1)
        self.forest.recur = self._recur  # type: ignore[method-assign]

    def _recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None) -> Tensor:
        self.states = States.of(k, v, beta)
        return self.forest.in_chunks(self.states, q, k, v, g, beta)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, weighing: Weighing) -> Tensor:
        self.tensors |= {"q": q, "k": k, "v": v}
        scale, window, cap, sinks = weighing
        self.settings = scale, window, cap, sinks is not None or weighing.has_chunks
        self.heads.add(Heads.of(q, k, v, weighing))
        return made_up((*q.shape[:2], v.shape[2]), q.dtype)

    def watch(self, module: nn.Module, run: Callable[[], Any]) -> tuple[dict[str, Tensor], Any]:
        def note(name: str, linear: nn.Module, arguments: tuple[Tensor]) -> None:
            self.tensors[name] = arguments[0].flatten(0, -2)

        self.tensors, self.settings, self.states = {}, None, None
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
    windows, mixers = windows_of(sketch), mixers_of(base.skeleton)
    with attending(sketch.configs, observer.attend, {modules[name]: setting for name, setting in windows.items()}):
        calls = sketch.trace(modules, [*POSITIONS, sketch.last_position])  # some attention changes far into a text
        heads = frozenset(kind._replace(backend=base.backend, dtype=base.dtype) for kind in observer.heads)
        counts_rows = any(
            _counts_rows(modules[name], call) for name, call in calls.items() if hasattr(modules[name], "is_causal")
        )
        shortcuts, states = {}, {}
        for name, call in calls.items():
            if shortcut := _find_shortcut(modules[name], call, observer, name in mixers):
                shortcuts[name] = shortcut
                if observer.states:
                    states[name] = observer.states._replace(backend=base.backend, dtype=base.dtype)

    readers = defaultdict(list)
    for name, call in calls.items():
        if isinstance(modules[name], HollowLinear) and name.startswith(f"{sketch.stack}."):
            readers[name.rpartition(".")[0], id(call.arguments[0])].append(name)
    layers = [f"{sketch.stack}.{index}" for index in range(len(modules[sketch.stack]))]
    mlps = [f"{layer}.{name}" for layer in layers for name in MLP_NAMES if _is_rowwise(calls.get(f"{layer}.{name}"))]
    return Anatomy(
        heads=heads,
        windows=windows,
        mixers=mixers,
        states=states,
        ending=Ending.of(sketch.model, torch.device("cpu")),
        misfit="its layers take a token's row for its position" if counts_rows else None,
        rowwise=tuple(mlps),
        last_mlp=next((name for name in mlps if name.startswith(f"{layers[-1]}.")), None),
        same_input=tuple(tuple(names) for names in readers.values() if len(names) > 1),
        shortcuts=shortcuts,
    )


def _is_rowwise(call: Call | None) -> bool:
    if not call or len(call.arguments) != 1 or call.options or not isinstance(call.result, Tensor):
        return False
    return call.result.dim() == 3 and call.result.shape == call.arguments[0].shape


def _find_shortcut(module: nn.Module, call: Call, observer: _Observer, is_mixer: bool) -> Shortcut | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (is_mixer or eps or hasattr(module, "gate_proj") or hasattr(module, "q_proj")):
        return None
    tensors, settings = observer.watch(module, lambda: module(*call.arguments, **call.options))
    candidates: list[Any]
    if is_mixer:
        candidates = mixer_shortcuts(module)
    elif settings:
        scale, window, cap, _ = settings
        candidates = [RotaryAttention(scale, bool(window), cap)]
    elif eps:
        candidates = [RmsNorm(eps, adds_one=False), RmsNorm(eps, adds_one=True)]
    else:
        candidates = [GatedMlp(activation) for activation in get_args(Activation)]
    for shortcut in candidates:
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):  # it has other parts, or other shapes
            run = partial(shortcut, module, Shared(observer.attend, observer.forest), *call.arguments, **call.options)
            got, got_settings = observer.watch(module, run)
            if got_settings == settings and _are_same(got, tensors, 1e-5 if is_mixer else 0):
                return shortcut
    return None


def _are_same(got: dict[str, Tensor], expected: dict[str, Tensor], slack: float) -> bool:
    """`slack` is a share of the largest value. A long sum needs it, but it would hide a wrong activation."""
    return got.keys() == expected.keys() and all(
        got[name].shape == tensor.shape
        and torch.allclose(got[name], tensor, rtol=1e-4, atol=1e-3 + slack * tensor.abs().max().item())
        for name, tensor in expected.items()
    )
