"""`qlora-kit compare`: how far a second model's predictions are from a first one's."""

import math
from copy import copy
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from qlora_kit.console import printable, progress, table
from qlora_kit.data.corpus import Corpus
from qlora_kit.errors import UserError
from qlora_kit.loaded import Loaded
from qlora_kit.model.device import to_device
from qlora_kit.model.head import divergence
from qlora_kit.model.heap import reusing_memory
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Pack

WORST = 5


@dataclass
class Comparison:
    kl: float  # KL(first || second), in nats for each learned token
    top_token_agreement: float
    perplexity: list[float]
    tokens: int
    most_different: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        figures = [
            ("KL divergence", f"{self.kl:.3g} nats a token, over {self.tokens:,} tokens"),
            ("same top token", f"{self.top_token_agreement:.2%}"),
            ("perplexity", "{:.3f} for the first, {:.3f} for the second".format(*self.perplexity)),
        ]
        rows = [
            (row["row"], f"{row['kl']:.3g}", printable(" ".join(row["text"].split()))) for row in self.most_different
        ]
        return f"{table(figures)}\n\n{table([('row', 'KL', 'starts with'), *rows])}"


def compare(first: Loaded, second: Loaded, corpus: Corpus) -> Comparison:
    if first.chat.tokenizer.get_vocab() != second.chat.tokenizer.get_vocab():
        raise UserError("The two models have different tokens, so their predictions can't be compared.")
    scorers, plan = (first.scoring()[0], second.scoring()[0]), copy(second.scoring()[1])
    plan.packable = min(scorer.fast.longest for scorer in scorers)
    vocabulary = min(scorer.fast.head.vocabulary for scorer in scorers)  # the rest is padding

    @torch.no_grad()
    def compute(pack: Pack, thrift: Thrift) -> list[np.ndarray]:
        (one, a), (other, b) = (scorer.states(pack, thrift) for scorer in scorers)
        wanted, parts = to_device(pack.wanted, a.device)[:, None], []
        for rows in one.head.chunks(a, lean=True):
            p, q = one.head.distributions(a[rows])[:, :vocabulary], other.head.distributions(b[rows])[:, :vocabulary]
            picked = [x.gather(1, wanted[rows])[:, 0] for x in (p, q)]
            parts.append(torch.stack([divergence(p, q), p.argmax(1) == q.argmax(1), *picked], 1))
        bar.update(len(pack.examples))
        return [values.sum(0, dtype=float) for values in pack.per_example(torch.cat(parts).cpu().numpy())]

    owned = [(index, example) for index in range(len(corpus)) for example in corpus.examples([index])]
    with reusing_memory(scorers[0].device), progress("Comparing", "examples", total=len(owned)) as bar:
        sums = np.array(plan.map([example for _, example in owned], compute))
    counts = np.array([len(example.targets) for _, example in owned])
    kl, agreement, *logprobs = (sums.sum(0) / counts.sum()).tolist()
    worst = []
    for place in np.argsort(-sums[:, 0] / counts)[:WORST]:
        index, example = owned[place]
        text = first.chat.tokenizer.decode(example.ids[example.targets[:20]])
        worst.append({"row": corpus.where(index)[1], "kl": float(sums[place, 0] / counts[place]), "text": text})
    return Comparison(kl, agreement, [math.exp(-logprob) for logprob in logprobs], int(counts.sum()), worst)
