"""What the user reads before the first step, and after the last."""

import numpy as np
from torch import nn

from qlora_kit.console import size, table
from qlora_kit.model.device import describe
from qlora_kit.model.generation import generate
from qlora_kit.model.loading import stored_size
from qlora_kit.model.scorer import Scorer
from qlora_kit.training.job import Job

SAMPLE_TOKENS, SAMPLE_CHARACTERS, SAMPLE_PROMPT = 96, 300, 1024


def opening_summary(job: Job, model: nn.Module, scorer: Scorer, ranks: int, is_sharded: bool) -> str:
    base, lora = job.base, job.config.lora
    weights = sum(parameter.numel() for parameter in base.skeleton.parameters())
    compressed, plain = stored_size(model)
    storage = f"{size(compressed + plain)}{' a process' * is_sharded}"
    if not is_sharded:
        storage += f", {8 * (compressed + plain) / weights:.2f} bits per weight"
    if compressed:
        kind = base.quantization.type if base.to_4bit else base.format.name
        count = weights - plain // base.dtype.itemsize
        bits = 8 * compressed * (ranks if is_sharded else 1) / count
        storage += f" ({count / weights:.0%} of them in {kind.upper()} at {bits:.2f} bits)"
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    tokens = f", and the rows of {len(job.chat.new_ids)} new tokens" if job.chat.new_ids else ""
    data = f"{len(job.train):,} examples, {job.train.items['tokens'].sum():,} tokens"
    data += f"; {len(job.validation):,} for validation" if job.validation else ""
    notes = ", ".join(f"{count:,} {what}" for what, count in job.counts().items() if count)
    path = "compiled " * scorer.fast.compiled + scorer.fast.name
    rows = [
        ("model", f"{job.config.model}, {weights / 1e6:,.0f}M weights"),
        ("stored", storage),
        (
            "device",
            f"{describe(base.device)}, {base.quantization.compute_dtype}" + f", {ranks} processes" * (ranks > 1),
        ),
        ("path", path + "".join(f"; not {reason}" for reason in scorer.rejected)),
        ("trainable", f"{trainable:,} parameters (rank {lora.r}{tokens})"),
        ("data", data + (f" ({notes}{'; see left_out.jsonl' * bool(job.left_out)})" if notes else "")),
        ("steps", f"{job.steps:,}, of {job.config.train.batch_size} examples"),
    ]
    return table(rows)


def sample_answers(job: Job, model: nn.Module) -> list[tuple[str, str]]:
    """The tuned model's answers to a few prompts, held-out ones if there are any."""
    corpus, tokenizer = job.validation or job.train, job.chat.tokenizer
    picks = np.unique(np.linspace(0, len(corpus) - 1, job.config.train.samples).astype(int))
    samples = []
    for example in (corpus.examples([pick])[0] for pick in picks):
        is_text = example.targets[0] == 1
        prompt = example.ids[: min(32, len(example.ids) // 2) if is_text else example.targets[0]].tolist()
        room = min(SAMPLE_TOKENS, 2 * len(example.targets) + 8, job.base.context - len(prompt))
        if room > 0 and len(prompt) <= SAMPLE_PROMPT:
            answer = generate(model, [prompt], job.chat.stop_ids, room)[0]
            shown = tokenizer.decode(prompt)
            shown = shown if is_text else job.chat.template.last_message(shown)
            shown = shown if len(shown) <= SAMPLE_CHARACTERS else "..." + shown[-SAMPLE_CHARACTERS:]
            samples.append((shown, tokenizer.decode(answer) + "..." * (len(answer) == room)))
    return samples
