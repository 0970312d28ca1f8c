"""Log-likelihoods and answers for many examples at once, with all that they share computed once."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.loaded import Loaded
from qlora_kit.model.generation import decompressed, generate
from qlora_kit.model.heap import reusing_memory
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Example, Pack

Scores = tuple[np.ndarray, np.ndarray]  # for each learned token: its log-probability, and whether it is the likeliest
GENERATED_TOGETHER = 32


def score(model: Loaded, examples: Sequence[Example]) -> list[Scores]:
    scorer, plan = model.scoring()
    with reusing_memory(scorer.device), progress("Scoring", "examples", total=len(examples)) as bar:

        def compute(pack: Pack, thrift: Thrift) -> list[Scores]:
            scores = scorer.score(pack, thrift)
            bar.update(len(scores))
            return scores

        return plan.map(examples, compute)


def encode(model: Loaded, texts: list[str]) -> list[list[int]]:
    """Raw text, with one BOS in front if the tokenizer uses one."""
    bos = model.chat.bos
    return [ids if ids[:1] == bos else bos + ids for ids in model.chat.encoder.encode(texts)]


def opening_token(model: Loaded) -> int:
    """The context of text that has none."""
    tokenizer = model.chat.tokenizer
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def continuation(context: list[int], ending: list[int], window: int) -> Example:
    """A context that is longer than the model's window loses its start."""
    if len(ending) > window:
        raise UserError(f"A continuation of {len(ending):,} tokens is longer than the model's window of {window:,}.")
    ids = np.array((context + ending)[-window - 1 :], np.int32)
    return Example(ids, np.arange(len(ids)) >= len(ids) - len(ending))


def loglikelihoods(model: Loaded, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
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
    return [(float(logprobs.sum(dtype=float)), bool(is_top.all())) for logprobs, is_top in score(model, examples)]


def answers(
    model: Loaded, prompts: Sequence[list[int]], lengths: Sequence[int], stops: Sequence[str] = ()
) -> list[str]:
    """Greedy answers of at most `lengths` tokens. Prompts of like length go together."""
    scorer, plan = model.scoring()
    is_plain = scorer.fast.name == "fused" and not getattr(model.base.text_config, "sliding_window", None)
    longest = max((len(prompt) + length for prompt, length in zip(prompts, lengths, strict=True)), default=1)
    together = int(np.clip(plan.longest // (8 * longest), 1, GENERATED_TOGETHER))
    together = 1 if scorer.fast is scorer.stock else together  # padding is not safe for every architecture
    order = sorted(range(len(prompts)), key=lambda index: (lengths[index] // 16, len(prompts[index])))
    options = {"stop_strings": list(stops), "tokenizer": model.chat.tokenizer} if stops else {}
    results = [""] * len(prompts)
    with reusing_memory(scorer.device), decompressed(model.model) if prompts else nullcontext():
        for start in progress("Generating", "batches", range(0, len(order), together)):
            batch = order[start : start + together]
            room = max(1, min(max(lengths[i] for i in batch), model.base.context - max(len(prompts[i]) for i in batch)))
            generated = generate(
                model.model, [prompts[i] for i in batch], model.chat.stop_ids, room, 0, is_plain, **options
            )
            for index, ids in zip(batch, generated, strict=True):
                results[index] = model.chat.tokenizer.decode(ids[: lengths[index]])
    return results
