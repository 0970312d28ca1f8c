"""The training and validation sets of a config: what is left out, held out and mixed, and in which order it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from qlora_kit.config import TEXT_WINDOW, Data, Source
from qlora_kit.console import listed, say
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.preparation import Reading
from qlora_kit.data.reading.sources import open_source
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.selection import ITEM, LeftOut, check_left_out, fitting_objective, select
from qlora_kit.data.store import Store
from qlora_kit.errors import UserError
from qlora_kit.packing import Example

MOST_REPEATS = 10_000_000  # that mixing may add to an epoch


@dataclass
class Corpus:
    stores: list[Store]
    items: np.ndarray
    max_length: int
    objective: str  # that it was read for
    left_out: LeftOut = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.items)

    def item(self, index: int) -> list[Example]:
        item = self.items[index]
        records = range(item["record"], item["record"] + item["records"])
        found = [self.stores[item["store"]].example(record, self.max_length) for record in records]
        return [example for example in found if example.learned.any()]

    def examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        return [example for index in indices for example in self.item(index)]

    def chunks(self, size: int) -> Iterator[list[list[Example]]]:
        """Of so many items."""
        for start in range(0, len(self), size):
            yield [self.item(index) for index in range(start, min(start + size, len(self)))]

    def where(self, index: int) -> tuple[str, int]:
        """The file and row of an item."""
        return self.stores[self.items["store"][index]].name, int(self.items["row"][index])

    @property
    def columns(self) -> tuple[list[str], list[str]]:
        """Those that some row uses, and the others."""
        used = {name: None for store in self.stores for name, is_used in store.is_used.items() if is_used}
        return list(used), list({name: None for store in self.stores for name in store.is_used if name not in used})

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.items["digest"].tobytes() + self.items["tokens"].tobytes())


def load_data(
    data: Data, objective: str, chat: ChatFormat, context: int, seed: int, text_window: int
) -> tuple[Corpus, Corpus | None]:
    train = read_sources(data.train, data, objective, chat, context, text_window, is_training=True)
    validation = None
    if isinstance(data.eval, float):
        train, validation = hold_out(train, data.eval, seed)
    elif data.eval:
        validation = read_sources(data.eval, data, train.objective, chat, context, text_window)
    if any(source.weight for source in data.train):
        train = _mix(train, [source.weight or 1.0 for source in data.train], seed)
    return train, validation


def read_sources(
    sources: list[Source],
    data: Data,
    objective: str,
    chat: ChatFormat,
    context: int,
    text_window: int = TEXT_WINDOW,
    is_training: bool = False,
    tools: list[dict[str, Any]] | None = None,
) -> Corpus:
    """`objective` may be auto. The corpus then says which one fits."""
    max_length, truncate = data.max_length or context, data.too_long == "truncate"
    window, learn_all = data.max_length or min(context, text_window), data.learn == "all"

    def stores_of(source: Source, compares: bool) -> list[Store]:
        columns = Columns(source.columns or data.columns, data.ignore)
        longest = None if truncate else max_length
        reading = Reading(chat, columns, data.system, tools, learn_all, window, longest, compares)
        return [Store(part, reading) for part in open_source(source, columns.count_in, is_training)]

    if objective in ("auto", "sft"):
        by_source = [stores_of(source, compares=False) for source in sources]
        objective = objective if objective == "sft" else fitting_objective([*chain(*by_source)])
    if objective != "sft":
        if learn_all:
            raise UserError(f"data.learn=all is for train.objective=sft. {objective.upper()} compares answers.")
        by_source = [stores_of(source, compares=True) for source in sources]

    corpus, kept = Corpus([], np.empty(0, ITEM), max_length, objective), []
    for number, stores in enumerate(by_source):
        for store in _without_empty(stores):
            items, left_out = select(store, objective, max_length, truncate)
            items["source"], items["store"] = number, len(corpus.stores)
            corpus.stores.append(store)
            corpus.left_out += left_out
            kept.append(items)
    corpus.items = np.concatenate(kept)
    rows = sum(int(store.column("row")[-1]) for store in corpus.stores)
    check_left_out(corpus.left_out, rows, bool(len(corpus)), max_length, data.too_long)
    return corpus


def _without_empty(stores: list[Store]) -> list[Store]:
    if empty := [store.name for store in stores if not len(store.table)]:
        if len(empty) == len(stores):
            raise UserError(f"{listed(empty)} has no rows.")
        say(f"Skipping, as empty: {listed(empty)}.")
    return [store for store in stores if len(store.table)]


def hold_out(corpus: Corpus, fraction: float, seed: int) -> tuple[Corpus, Corpus]:
    """Copies of one row stay on one side, so that the held-out rows are really unseen."""
    distinct = np.unique(corpus.items["digest"])
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(f"data.eval={fraction} leaves none of the {len(distinct)} distinct examples to train on.")
    is_held = np.isin(corpus.items["digest"], np.random.default_rng(seed).permutation(distinct)[:count])
    return replace(corpus, items=corpus.items[~is_held]), replace(corpus, items=corpus.items[is_held], left_out=[])


def _mix(corpus: Corpus, weights: list[float], seed: int) -> Corpus:
    """Weights are shares of an epoch. No row is dropped to reach them: the sources that fall short are repeated."""
    groups = [corpus.items[corpus.items["source"] == number] for number in range(len(weights))]
    scale = max(len(group) / weight for group, weight in zip(groups, weights, strict=True))
    if (repeats := scale * sum(weights) - len(corpus)) > MOST_REPEATS:
        raise UserError(
            f"To reach the sources' weights, an epoch would need {repeats:,.0f} repeated rows; the limit is "
            f"{MOST_REPEATS:,}. Weights are shares of an epoch, so bring them nearer to the sources' sizes."
        )
    random = np.random.default_rng(seed)
    mixed, places = [], []
    for group, weight in zip(groups, weights, strict=True):
        if len(group):
            times, extra = divmod(round(scale * weight), len(group))
            mixed.append(np.concatenate([np.tile(group, times), random.permutation(group)[:extra]]))
            places.append((np.arange(len(mixed[-1])) + 0.5) / len(mixed[-1]))
    return replace(corpus, items=np.concatenate(mixed)[np.argsort(np.concatenate(places), kind="stable")])


class Batches:
    """The items of each step, as a function of its number alone. A resumed run needs no other state."""

    def __init__(self, corpus: Corpus, size: int, shuffle: bool, seed: int):
        self.corpus, self.size, self.shuffle, self.seed = corpus, size, shuffle, seed
        self.per_epoch = -(-len(corpus) // size)
        self._epoch, self._order = -1, np.arange(len(corpus))

    def __call__(self, step: int) -> list[list[Example]]:
        epoch, place = divmod(step - 1, self.per_epoch)
        if self.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.corpus))
        items = [self.corpus.item(index) for index in self._order[place * self.size : (place + 1) * self.size].tolist()]
        seeds = iter(np.random.default_rng([self.seed, epoch, step]).integers(2**31, size=sum(map(len, items))))
        return [[replace(example, seed=int(next(seeds))) for example in item] for item in items]
