"""Generating answers, through transformers' `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from os.path import commonprefix
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import DynamicCache, GenerationConfig

from qlora_kit.model.device import free_memory, without_cudnn_attention
from qlora_kit.model.linear import Projection, dense_weight
from qlora_kit.model.paths import replace_module


@torch.no_grad()
@without_cudnn_attention()
def generate(
    model: nn.Module,
    prompts: Sequence[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    temperature: float = 0,
    share_prefix: bool = False,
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
        decoder = model.get_decoder()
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
def decompressed(model: nn.Module) -> Iterator[None]:
    """Dense layers with their adapters merged in, if memory is plentiful. Else each token decompresses them all."""
    like = model.get_input_embeddings().weight
    layers = [
        (parent, name, Projection.of(module, torch.Generator()))
        for parent in model.get_decoder().modules()
        for name, module in parent.named_children()
        if Projection.supports(module) and type(module) is not nn.Linear and not isinstance(parent, LoraLayer)
    ]
    weights = sum(getattr(p.base, "in_features", 0) * getattr(p.base, "out_features", 0) for _, _, p in layers)
    with ExitStack() as stack:
        for parent, name, p in layers if 2 * weights * like.itemsize < free_memory(like.device) else ():
            weight = dense_weight(p.base, like.dtype)
            if p.a is not None and p.b is not None:
                weight = torch.addmm(weight.float(), p.b.detach(), p.a.detach(), alpha=p.scale).to(like.dtype)
            linear = nn.Linear(1, 1, device="meta")
            linear.weight, linear.bias = nn.Parameter(weight, False), p.base.bias
            replace_module(stack, parent, name, linear)
        yield
