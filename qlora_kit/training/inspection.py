"""`qlora-kit inspect`: what will be learned."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from qlora_kit.console import printable, table
from qlora_kit.packing import Example, computed_rows
from qlora_kit.training.setup import TrainingSetup

SHOWN, SAMPLED_STEPS, LONGEST_RUN = 3, 200, 1200
SPELLED = "«as text: "


class Inspection:
    def __init__(self, setup: TrainingSetup):
        self.setup = setup

    def examples(self) -> Iterator[dict[str, Any]]:
        """Every training example, in the order of the files."""
        for index in range(len(self.setup.train)):
            file, row = self.setup.train.where(index)
            for example in self.setup.train.item(index):
                side = {} if self.setup.train.objective == "sft" else {"preferred": example.is_preferred}
                yield {
                    "row": row,
                    "input_ids": example.ids.tolist(),
                    "learned": example.learned.astype(int).tolist(),
                    "file": file,
                    **side,
                }

    def statistics(self) -> dict[str, Any]:
        """The shares are those of the first steps, since what is shared depends on which examples meet in a step."""
        setup, tokens, learned, needed, computed = self.setup, 0, 0, 0, 0
        for step in range(1, min(setup.batches.per_epoch, SAMPLED_STEPS) + 1):
            examples = [example for item in setup.batches(step) for example in item]
            tokens += sum(len(example.ids) for example in examples)
            learned += sum(len(example.targets) for example in examples)
            needed += sum(len(example.inputs) for example in examples)
            computed += computed_rows(examples, share=not setup.config.lora.dropout)
        spread = np.percentile(setup.train.items["longest"], [0, 50, 90, 99, 100]).round().astype(int).tolist()
        return {
            "objective": setup.train.objective,
            "examples": len(setup.train),
            "validation examples": len(setup.validation or ()),
            "tokens": int(setup.train.items["tokens"].sum()),
            "lengths": dict(zip(("shortest", "median", "90%", "99%", "longest"), spread, strict=True)),
            "learned tokens": learned / tokens,
            "shared tokens": (needed - computed) / tokens,
            "columns": setup.columns(),
            "left out": sum(row["reason"] != "truncated" for row in setup.left_out),
            **setup.counts(),
        }

    def text(self, colour: bool = False) -> str:
        corpus, blocks = self.setup.train, ["Learned tokens stand between ⟦ and ⟧."]
        for index in np.unique(np.linspace(0, len(corpus) - 1, SHOWN).astype(int)):
            for example in corpus.item(index):
                file, row = corpus.where(index)
                side = "" if corpus.objective == "sft" else ", preferred" if example.is_preferred else ", not preferred"
                counts = f"{len(example.ids):,} tokens, {len(example.targets):,} learned"
                title = f"--- {printable(file)}, row {row}{side}: {counts}"
                blocks.append(f"{title}\n{self._marked(example, colour)}")
        blocks.append(table([(name, _shown(value)) for name, value in self.statistics().items()]))
        if self.setup.left_out:
            blocks += [
                printable("\n".join("{file}, row {row}: {reason}".format(**row) for row in self.setup.left_out[:5]))
            ]
        return "\n\n".join(blocks)

    __str__ = text

    def _marked(self, example: Example, colour: bool) -> str:
        text = ""
        for is_learned, run in groupby(zip(example.learned, example.ids.tolist(), strict=True), lambda pair: pair[0]):
            piece = printable(self._decoded([id_ for _, id_ in run]))
            if len(piece) > LONGEST_RUN:
                piece = f"{piece[: LONGEST_RUN // 2]} [...] {piece[-LONGEST_RUN // 2 :]}"
            if is_learned:
                piece = f"\033[32m⟦{piece}⟧\033[0m" if colour else f"⟦{piece}⟧"
            text += piece
        return text

    def _decoded(self, ids: list[int]) -> str:
        """Text that only spells a control token is marked, so that it can't be taken for the token."""
        tokenizer, encoder = self.setup.chat.tokenizer, self.setup.chat.encoder
        control, text = set(tokenizer.convert_tokens_to_ids(list(encoder.control_tokens))), ""
        if len(encoder.control.findall(whole := tokenizer.decode(ids))) == sum(id_ in control for id_ in ids):
            return whole
        for is_control, run in groupby(ids, lambda id_: id_ in control):
            piece = tokenizer.decode(list(run))
            text += piece if is_control else encoder.control.sub(lambda found: f"{SPELLED}{found[0]}»", piece)
        return text


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return ", ".join(f"{name} {count:,}" for name, count in value.items())
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
