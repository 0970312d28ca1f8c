"""What the user reads before the first step, and after the last."""

import numpy as np
from peft import PeftModel
from torch import nn

from qlora_kit.console import counted, say, size, table
from qlora_kit.model.device import describe
from qlora_kit.model.generation import generate
from qlora_kit.model.loading import stored_size
from qlora_kit.model.scorer import Scorer
from qlora_kit.training.job import Job

SAMPLE_TOKENS, SAMPLE_CHARACTERS, SAMPLE_PROMPT = 64, 300, 1024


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
    data = f"{counted(len(job.train), 'example')}, {job.train.items['tokens'].sum():,} tokens"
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
        ("steps", f"{job.steps:,}, of {counted(job.config.train.batch_size, 'example')}"),
    ]
    return table(rows)


def sample_answers(job: Job, adapted: PeftModel, longest: int) -> list[tuple[str, str, str]]:
    """A few prompts, held-out ones if there are any, with the answers of the base and of the tuned model."""
    corpus, decode = job.validation or job.train, job.chat.tokenizer.decode
    picks = np.unique(np.linspace(0, len(corpus) - 1, job.config.train.samples).astype(int))
    room = min(SAMPLE_PROMPT, longest, job.base.context - SAMPLE_TOKENS)
    shown, prompts, length = [], [], 0
    for example in (corpus.examples([pick])[0] for pick in picks):
        is_text = example.targets[0] == 1
        prompt = example.ids[: min(32, len(example.ids) // 2) if is_text else example.targets[0]].tolist()
        if len(prompt) <= room:
            text = decode(prompt) if is_text else job.chat.template.last_message(decode(prompt))
            shown.append(text if len(text) <= SAMPLE_CHARACTERS else "..." + text[-SAMPLE_CHARACTERS:])
            prompts.append(prompt)
            length = min(SAMPLE_TOKENS, max(length, len(example.targets) + 8))
    if not prompts:
        return []

    def answers() -> list[str]:
        generated = generate(adapted.get_base_model(), prompts, job.chat.stop_ids, length)
        return [decode(ids) + "..." * (len(ids) == length) for ids in generated]

    say("Generating sample answers.")
    with adapted.disable_adapter():
        before = answers()
    return list(zip(shown, before, answers(), strict=True))
