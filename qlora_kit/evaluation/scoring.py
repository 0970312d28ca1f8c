"""Log-likelihoods and answers for many examples at once, with all that they share computed once."""

from collections.abc import Sequence

import numpy as np

from qlora_kit.console import progress
from qlora_kit.data.chat import ChatFormat
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.errors import UserError
from qlora_kit.models import LoadedModel
from qlora_kit.packing import Example


def encode(chat: ChatFormat, texts: list[str]) -> list[list[int]]:
    """Raw text, with one BOS in front if the tokenizer uses one."""
    return [ids if ids[:1] == chat.bos else chat.bos + ids for ids in chat.encoder.encode(texts)]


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
    encoded = iter(encode(model.chat, [text for start, ending in pairs for text in (start.rstrip(), start + ending)]))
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
    model: LoadedModel, prompts: Sequence[list[int]], most_tokens: int, stops: Sequence[str] = ()
) -> list[tuple[str, bool]]:
    """Greedy answers, each with whether it was cut. One ends early once it holds any of the `stops`."""
    decode, reach = model.chat.tokenizer.decode, max((len(stop.encode()) for stop in stops), default=0) + 1
    written = [Answer(prompt, max(1, min(most_tokens, model.base.context - len(prompt)))) for prompt in prompts]
    with progress("Generating", "answers", total=len(written)) as bar:

        def on_token(answer: Answer) -> None:
            ending = decode(answer.ids[-reach:]) if stops else ""
            answer.has_ended |= any(stop in ending for stop in stops if stop)
            bar.update(int(answer.is_done))

        if written:
            model.engine.generate(written, Rule(model.chat.stop_ids, on_token=on_token))
    return [(decode(answer.ids), answer.is_cut) for answer in written]
