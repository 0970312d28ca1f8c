"""What the user reads before the first step, and after the last."""

from contextlib import AbstractContextManager

import numpy as np

from qlora_kit.adapters.on_experts import is_on_stack
from qlora_kit.adapters.targets import expert_rank
from qlora_kit.console import counted, say, size, table
from qlora_kit.engine.engine import Engine
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.training.objectives import WITH_REFERENCE
from qlora_kit.training.setup import TrainingSetup
from qlora_kit.weights.quantized import stored_size

SAMPLE_TOKENS, SAMPLE_CHARACTERS, SAMPLE_PROMPT = 64, 300, 1024


def opening_summary(setup: TrainingSetup, engine: Engine) -> str:
    base = setup.base
    device = f"{base.backend.describe()}, {base.quantization.compute_dtype}"
    if engine.ranks.count > 1:
        device += f", {engine.ranks.count} processes"
    trainable = sum(parameter.numel() for parameter in engine.model.parameters() if parameter.requires_grad)
    tokens = f", and the rows of {len(setup.chat.new_ids)} new tokens" if setup.chat.new_ids else ""
    lora = setup.config.lora
    has_experts = any(map(is_on_stack, engine.model.modules()))
    experts = f", and {expert_rank(base, lora)} in each expert" if has_experts else ""
    rows = [
        ("model", f"{setup.config.model}, {base.weight_count / 1e6:,.0f}M weights"),
        ("stored", _storage(engine)),
        ("device", device),
        ("path", engine.paths),
        ("trainable", f"{trainable:,} parameters ({'DoRA, ' if lora.dora else ''}rank {lora.r}{experts}{tokens})"),
        ("objective", _objective(setup)),
        ("data", _data(setup)),
        ("columns", setup.columns()),
        ("steps", f"{setup.steps:,}, of {counted(setup.config.train.batch_size, 'example')}"),
    ]
    return table(rows)


def _objective(setup: TrainingSetup) -> str:
    train = setup.config.train
    text = train.objective if train.objective == "sft" else f"{train.objective}, beta {train.beta:g}"
    if train.objective in WITH_REFERENCE:
        text += f", against {setup.config.lora.init_from or 'the base'}"
    return f"{text}; learning rate {train.learning_rate:g}"


def _storage(engine: Engine) -> str:
    base, (quantized, plain) = engine.base, stored_size(engine.model)
    if engine.ranks.in_lockstep:
        text = f"{size(quantized + plain)} a process"
        quantized *= engine.ranks.count
    else:
        text = f"{size(quantized + plain)}, {8 * (quantized + plain) / base.weight_count:.2f} bits per weight"
    if quantized:
        kind = base.quantization.type if base.to_4bit else base.format.name
        count = base.weight_count - plain // base.dtype.itemsize
        text += f" ({count / base.weight_count:.0%} of them in {kind.upper()} at {8 * quantized / count:.2f} bits"
        text += ", calibrated)" if base.calibrated else ")"
    return text


def _data(setup: TrainingSetup) -> str:
    text = f"{counted(len(setup.train), 'example')}, {setup.train.items['tokens'].sum():,} tokens"
    if setup.validation:
        text += f"; {len(setup.validation):,} for validation"
    if notes := ", ".join(f"{count:,} {what}" for what, count in setup.counts().items() if count):
        text += f" ({notes}; see left_out.jsonl)" if setup.left_out else f" ({notes})"
    return text


def sample_answers(
    setup: TrainingSetup, engine: Engine, untuned: AbstractContextManager[None]
) -> list[tuple[str, str, str]]:
    """A few prompts, held-out ones if there are any, with the answers of the `untuned` model and the tuned one."""
    corpus, decode = setup.validation or setup.train, setup.chat.tokenizer.decode
    picks = np.unique(np.linspace(0, len(corpus) - 1, setup.config.train.samples).astype(int))
    room = min(SAMPLE_PROMPT, engine.planner.longest, setup.base.context - SAMPLE_TOKENS)
    shown, prompts, length = [], [], 0
    for example in (corpus.item(pick)[0] for pick in picks):
        is_text = example.targets[0] == 1
        prompt = example.ids[: min(32, len(example.ids) // 2) if is_text else example.targets[0]].tolist()
        if len(prompt) <= room:
            text = decode(prompt) if is_text else setup.chat.template.last_message(decode(prompt))
            shown.append(text if len(text) <= SAMPLE_CHARACTERS else "..." + text[-SAMPLE_CHARACTERS:])
            prompts.append(prompt)
            length = min(SAMPLE_TOKENS, max(length, len(example.targets) + 8))
    if not prompts:
        return []

    def answers() -> list[str]:
        written = [Answer(prompt, length) for prompt in prompts]
        engine.generate(written, Rule(setup.chat.stop_ids))
        return [decode(answer.ids) + "..." * answer.is_cut for answer in written]

    say("Generating sample answers.")
    with untuned:
        before = answers()
    return list(zip(shown, before, answers(), strict=True))
