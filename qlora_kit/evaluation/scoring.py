"""Log-likelihoods and answers for many examples at once, with all that they share computed once."""

from collections.abc import Sequence

import numpy as np

from qlora_kit.errors import UserError
from qlora_kit.models import LoadedModel
from qlora_kit.packing import Example


def encode(model: LoadedModel, texts: list[str]) -> list[list[int]]:
    """Raw text, with one BOS in front if the tokenizer uses one."""
    bos = model.chat.bos
    return [ids if ids[:1] == bos else bos + ids for ids in model.chat.encoder.encode(texts)]


def opening_token(model: LoadedModel) -> int:
    """The context of text that has none."""
    tokenizer = model.chat.tokenizer
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def continuation(context: list[int], ending: list[int], window: int) -> Example:
    """A context that is longer than the model's window loses its start."""
    if len(ending) > window:
        raise UserError(f"A continuation of {len(ending):,} tokens is longer than the model's window of {window:,}.")
    ids = np.array((context + ending)[-window - 1 :], np.int32)
    return Example(ids, np.arange(len(ids)) >= len(ids) - len(ending))


def loglikelihoods(model: LoadedModel, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
    """For each (context, continuation): the log-likelihood, and whether greedy decoding would write it.

    The split follows lm-evaluation-harness: a context's trailing space belongs to the continuation, whose tokens are
    those of the whole text that lie past the context's length.
    """
    encoded = iter(encode(model, [text for context, ending in pairs for text in (context.rstrip(), context + ending)]))
    examples = []
    for _, ending in pairs:
        context, whole = next(encoded), next(encoded)
        if not context:
            context = [opening_token(model)]
            whole = whole if whole[:1] == context else context + whole
        if len(whole) <= len(context):
            raise UserError(f"The continuation {ending!r} adds no token to its context.")
        examples.append(continuation(context, whole[len(context) :], model.base.context))
    return [(float(logprobs.sum(dtype=float)), bool(is_top.all())) for logprobs, is_top in model.engine.score(examples)]


def answers(
    model: LoadedModel, prompts: Sequence[list[int]], lengths: Sequence[int], stops: Sequence[str] = ()
) -> list[str]:
    """Greedy answers of at most `lengths` tokens."""
    options = {"stop_strings": list(stops), "tokenizer": model.chat.tokenizer} if stops else {}
    generated = model.engine.generate(prompts, lengths, model.chat.stop_ids, **options) if prompts else []
    return [model.chat.tokenizer.decode(ids) for ids in generated]
