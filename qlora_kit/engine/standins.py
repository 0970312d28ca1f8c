"""Module replacement: how the kit changes what a model computes, for a while, without touching its code."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from qlora_kit.kernels.attention import Attention
from qlora_kit.kernels.weighing import Chunks, Weighing


class StandIn(nn.Module):
    """Calls a function in place of a module, and looks like that module otherwise."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]):
        super().__init__()
        self.module, self.forward = module, function

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


class Swap(NamedTuple):
    parent: nn.Module
    name: str
    module: nn.Module


def stand_in(model: nn.Module, name: str, function: Callable[..., Any]) -> Swap:
    parent, _, child = name.rpartition(".")
    return Swap(model.get_submodule(parent), child, StandIn(model.get_submodule(name), function))


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    with ExitStack() as stack:
        for parent, name, module in swaps:
            stack.callback(parent.register_module, name, getattr(parent, name))
            parent.register_module(name, module)
        yield


def configs_of(decoder: nn.Module) -> list[Any]:
    """Each layer looks its attention function up in one of these."""
    return list({id(module.config): module.config for module in decoder.modules() if "config" in vars(module)}.values())


Windows = Mapping[nn.Module, str | None]  # for an attention module, the setting that limits what its mask lets it see
SLIDING, CHUNKED = "sliding_window", "attention_chunk_size"
_running: dict[int, tuple[Attention, Windows]] = {}  # by config


@contextmanager
def implemented_by(configs: list[Any], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        for config in configs:
            config._attn_implementation = name
        yield


@contextmanager
def attending(configs: list[Any], attend: Attention, windows: Windows) -> Iterator[None]:
    """The layers call `attend` where they would call PyTorch's attention, and the model makes no mask for them."""
    with implemented_by(configs, "forest"), ExitStack() as stack:
        for config in configs:
            _running[id(config)] = attend, windows
            stack.callback(_running.pop, id(config))
        yield


def _forest_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' tensors are [1, heads, rows, width]."""
    sinks = options.pop("s_aux", None)
    extras = [
        name
        for name, value in options.items()
        if isinstance(value, Tensor) and "position_" not in name and "_position" not in name
    ]
    if (
        attention_mask is not None
        or extras
        or "position_bias" in options
        or len(q) > 1
        or not getattr(module, "is_causal", True)
    ):
        raise NotImplementedError("its attention has a mask or a bias of its own")
    (attend, windows), window = _running[id(module.config)], options.get("sliding_window")
    if module in windows:
        window = getattr(module.config, windows[module] or "", None)
        window = Chunks(window) if window and windows[module] == CHUNKED else window
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, Weighing(scale, window, options.get("softcap"), sinks))[None], None


AttentionInterface.register("forest", _forest_attention)
