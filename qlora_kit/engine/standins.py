"""Module replacement: how the kit changes what a model computes, for a while, without touching its code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from qlora_kit.kernels.attention import Attention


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


_attention_of_config: dict[int, Attention] = {}


@contextmanager
def attending(configs: list[Any], attend: Attention) -> Iterator[None]:
    """The layers call `attend` where they would call PyTorch's attention, and the model makes no mask for them."""
    with ExitStack() as stack:
        for config in configs:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        for config in configs:
            config._attn_implementation, _attention_of_config[id(config)] = "forest", attend
            stack.callback(_attention_of_config.pop, id(config))
        yield


def _forest_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' tensors are [1, heads, rows, width]."""
    if attention_mask is not None or options.get("s_aux") is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention has a mask or sinks of its own")
    if getattr(module.config, "attention_chunk_size", None):
        raise NotImplementedError("its attention is chunked")
    attend, scale = _attention_of_config[id(module.config)], options.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, scale, options.get("sliding_window"), options.get("softcap"))[None], None


AttentionInterface.register("forest", _forest_attention)
