"""`qlora-kit compare`: how far a second model's predictions are from a first one's."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from qlora_kit.console import printable, table
from qlora_kit.data.corpus import Corpus
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.errors import UserError
from qlora_kit.evaluation.results import perplexity
from qlora_kit.kernels.head import divergence
from qlora_kit.models import LoadedModel
from qlora_kit.packing import Example, Pack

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


def compare(first: LoadedModel, second: LoadedModel, corpus: Corpus) -> Comparison:
    if first.chat.tokenizer.get_vocab() != second.chat.tokenizer.get_vocab():
        raise UserError("The two models have different tokens, so their predictions can't be compared.")
    owned = [(index, example) for index in range(len(corpus)) for example in corpus.examples([index])]
    sums = compare_examples(first, second, [example for _, example in owned])
    counts = np.array([len(example.targets) for _, example in owned])
    kl, agreement, *logprobs = (sums.sum(0) / counts.sum()).tolist()
    worst = []
    for place in np.argsort(-sums[:, 0] / counts)[:WORST]:
        index, example = owned[place]
        text = first.chat.tokenizer.decode(example.ids[example.targets[:20]])
        worst.append({"row": corpus.where(index)[1], "kl": float(sums[place, 0] / counts[place]), "text": text})
    return Comparison(kl, agreement, [perplexity(-logprob) for logprob in logprobs], int(counts.sum()), worst)


def compare_examples(first: LoadedModel, second: LoadedModel, examples: list[Example]) -> np.ndarray:
    """For each, summed over its learned tokens: the KL, whether the top tokens agree, and both log-probabilities."""
    vocabulary = min(model.engine.paths.fast.head.vocabulary for model in (first, second))  # the rest is padding
    planning = min(second.engine, first.engine, key=lambda engine: engine.paths.fast.longest)  # its packs suit both

    @torch.no_grad()
    def compute(pack: Pack, recomputation: Recomputation) -> list[np.ndarray]:
        one, other = first.engine.path_for(pack), second.engine.path_for(pack)
        a, b = one.states(pack, recomputation), other.states(pack, recomputation)
        wanted, parts = one.backend.upload(pack.wanted)[:, None], []
        for rows in one.head.chunks(a, lean=True):
            p, q = one.head.distributions(a[rows])[:, :vocabulary], other.head.distributions(b[rows])[:, :vocabulary]
            picked = [x.gather(1, wanted[rows])[:, 0] for x in (p, q)]
            parts.append(torch.stack([divergence(p, q), p.argmax(1) == q.argmax(1), *picked], 1))
        return [values.sum(0, dtype=float) for values in pack.per_example(torch.cat(parts).cpu().numpy())]

    return np.array(planning.map("Comparing", examples, compute))
