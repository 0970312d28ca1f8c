"""Generating answers, through transformers' `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from os.path import commonprefix
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import DynamicCache, GenerationConfig

from qlora_kit.adapters.applying import is_projection
from qlora_kit.adapters.merging import merged_weight
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.engine.standins import Swap, swapped
from qlora_kit.kernels.attention import without_cudnn
from qlora_kit.weights.quantized import dense_weight
from qlora_kit.weights.structure import decoder_of


@torch.no_grad()
@without_cudnn()
def generate(
    model: nn.Module,
    prompts: Sequence[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    share_prefix: bool,
    temperature: float = 0,
    **options: Any,
) -> list[list[int]]:
    """Each prompt's answer, without its stop token. At temperature 0 it is greedy, whatever the model's defaults.

    With `share_prefix` the prompts' common start is computed once, and the padding lies after it. That is right only
    for models whose every layer attends to the whole sequence.
    """
    device = model.get_input_embeddings().weight.device
    shared = len(commonprefix([prompt[:-1] for prompt in prompts])) if share_prefix and len(prompts) > 1 else 0  # type: ignore[arg-type]
    width = max(map(len, prompts))
    ids = torch.tensor([p[:shared] + [-1] * (width - len(p)) + p[shared:] for p in prompts], device=device)
    if shared:
        decoder = decoder_of(model)
        name = "cache" if "cache" in signature(decoder.forward).parameters else "past_key_values"  # in older releases
        options[name] = cache = DynamicCache(config=model.config)
        decoder(input_ids=ids[:1, :shared], use_cache=True, **{name: cache})
        cache.batch_repeat_interleave(len(prompts))
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    config = GenerationConfig(
        max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0], **sampling
    )
    output = model.generate(
        input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=config, **options
    )
    answers = output[:, width:].tolist()
    return [answer[: next((i for i, id_ in enumerate(answer) if id_ in stop_ids), None)] for answer in answers]


@contextmanager
def decompressed(model: nn.Module, budget: Budget) -> Iterator[None]:
    """Dense layers with their adapters merged in, if memory is plentiful. Else each token decompresses them all."""
    layers = [
        Swap(parent, name, module)
        for parent in decoder_of(model).modules()
        for name, module in parent.named_children()
        if is_projection(module) and type(module) is not nn.Linear and not isinstance(parent, LoraLayer)
    ]
    dtype = model.get_input_embeddings().weight.dtype
    weights = sum(getattr(layer, "in_features", 0) * getattr(layer, "out_features", 0) for _, _, layer in layers)
    if not budget.can_spare(weights * dtype.itemsize):
        layers = []
    with swapped(Swap(parent, name, _dense(layer, dtype)) for parent, name, layer in layers):
        yield


def _dense(layer: nn.Module, dtype: torch.dtype) -> nn.Linear:
    frozen, linear = getattr(layer, "base_layer", layer), nn.Linear(1, 1, device="meta")
    linear.weight = nn.Parameter(merged_weight(layer, dense_weight(frozen, dtype)).to(dtype), False)
    linear.bias = frozen.bias
    return linear
