"""The training and validation sets of a config: what is left out, held out and mixed, and in which order it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from qlora_kit.config import Data, Source
from qlora_kit.console import listed, say
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.preparation import Reading
from qlora_kit.data.reading.sources import open_source
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.store import Store
from qlora_kit.errors import UserError
from qlora_kit.packing import Example

MAX_LEFT_OUT = 0.05
MOST_REPEATS = 10_000_000  # that mixing may add to an epoch
TEXT_WINDOW = 2048  # tokens, unless data.max_length says otherwise

# An item is what `batch_size` counts: a window of text, or a conversation with all of its sequences.
ITEM = np.dtype(
    {
        "names": ["source", "store", "record", "records", "row", "longest", "tokens", "digest"],
        "formats": ["i4", "i4", "i8", "i4", "i8", "i4", "i8", "u8"],
    }
)


@dataclass
class Corpus:
    stores: list[Store]
    items: np.ndarray
    max_length: int
    left_out: list[dict[str, Any]] = field(default_factory=list)  # file, row, tokens and reason; cut rows too

    def __len__(self) -> int:
        return len(self.items)

    def examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        found = [
            self.stores[item["store"]].example(int(record), self.max_length)
            for item in self.items[indices]
            for record in range(item["record"], item["record"] + item["records"])
        ]
        return [example for example in found if example.learned.any()]

    def chunks(self, size: int) -> Iterator[list[Example]]:
        return (self.examples(range(start, min(start + size, len(self)))) for start in range(0, len(self), size))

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


def load_data(data: Data, chat: ChatFormat, context: int, seed: int, text_window: int) -> tuple[Corpus, Corpus | None]:
    train = read_sources(data.train, data, chat, context, text_window, is_training=True)
    validation = None
    if isinstance(data.eval, float):
        train, validation = hold_out(train, data.eval, seed)
    elif data.eval:
        validation = read_sources(data.eval, data, chat, context, text_window)
    if any(source.weight for source in data.train):
        train = _mix(train, [source.weight or 1.0 for source in data.train], seed)
    return train, validation


def read_sources(
    sources: list[Source],
    data: Data,
    chat: ChatFormat,
    context: int,
    text_window: int = TEXT_WINDOW,
    is_training: bool = False,
) -> Corpus:
    corpus, truncate = Corpus([], np.empty(0, ITEM), data.max_length or context), data.too_long == "truncate"
    window, kept = data.max_length or min(context, text_window), []
    for number, source in enumerate(sources):
        columns = Columns(source.columns or data.columns, data.ignore)
        reading = Reading(
            chat, columns, data.system, data.learn == "all", window, None if truncate else corpus.max_length
        )
        stores = [Store(part, reading) for part in open_source(source, columns.count_in, is_training)]
        if empty := [store.name for store in stores if not len(store.table)]:
            if len(empty) == len(stores):
                raise UserError(f"{listed(empty)} has no rows.")
            say(f"Skipping, as empty: {listed(empty)}.")
        for store in (store for store in stores if len(store.table)):
            items, left_out = _select(store, corpus.max_length, truncate)
            items["source"], items["store"] = number, len(corpus.stores)
            corpus.stores.append(store)
            corpus.left_out += left_out
            kept.append(items)
    corpus.items = np.concatenate(kept)
    _check_left_out(corpus, data.too_long)
    return corpus


def _select(store: Store, max_length: int, truncate: bool) -> tuple[np.ndarray, list[dict[str, Any]]]:
    starts = np.flatnonzero(store.column("opens"))
    lengths = store.column("length")
    items = np.zeros(len(starts), ITEM)
    items["record"], items["records"] = starts, np.diff(starts, append=len(lengths))
    items["row"], items["digest"] = store.column("row")[starts], np.add.reduceat(store.column("digest"), starts)
    items["tokens"] = np.add.reduceat(lengths.clip(max=max_length), starts)
    longest = np.maximum.reduceat(lengths, starts)
    items["longest"] = longest.clip(max=max_length)
    first_learned = np.minimum.reduceat(store.column("first_learned"), starts)
    is_long = longest > max_length
    is_kept = (first_learned >= 0) & (first_learned < max_length if truncate else ~is_long)
    noted = np.flatnonzero(is_long | ~is_kept)
    conditions = [is_kept[noted], is_long[noted], store.column("is_bad")[starts[noted]]]
    reasons = np.select(conditions, ["truncated", "too long", "labelled bad"], "nothing to learn").tolist()
    left_out = [
        {"file": store.name, "row": int(items["row"][index]), "tokens": int(longest[index]), "reason": reason}
        for index, reason in zip(noted, reasons, strict=True)
    ]
    return items[is_kept], left_out


def _check_left_out(corpus: Corpus, too_long: str) -> None:
    rows = sum(int(store.column("row")[-1]) for store in corpus.stores)
    long, empty = ([r for r in corpus.left_out if r["reason"] == reason] for reason in ("too long", "nothing to learn"))
    if long and (not len(corpus) or (too_long == "stop" and len(long) > MAX_LEFT_OUT * rows)):
        raise UserError(
            f"{len(long):,} of {rows:,} rows are longer than {corpus.max_length:,} tokens, starting with "
            f"{long[0]['file']}, row {long[0]['row']}. Raise data.max_length (the longest has "
            f"{max(row['tokens'] for row in long):,}), or set data.too_long to drop or truncate."
        )
    if not len(corpus) and not empty:
        raise UserError("Every row is labelled as a bad answer, so there is nothing to learn.")
    if len(empty) > MAX_LEFT_OUT * rows or not len(corpus):
        raise UserError(
            f"{len(empty):,} of {rows:,} rows have nothing to learn (no answer, an empty one, or a weight of 0), "
            f"starting with {empty[0]['file']}, row {empty[0]['row']}. Mend or remove them."
        )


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
    """The examples of each step, as a function of its number alone. A resumed run needs no other state."""

    def __init__(self, corpus: Corpus, size: int, shuffle: bool, seed: int):
        self.corpus, self.size, self.shuffle, self.seed = corpus, size, shuffle, seed
        self.per_epoch = -(-len(corpus) // size)
        self._epoch, self._order = -1, np.arange(len(corpus))

    def __call__(self, step: int) -> list[Example]:
        epoch, place = divmod(step - 1, self.per_epoch)
        if self.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.corpus))
        examples = self.corpus.examples(self._order[place * self.size : (place + 1) * self.size])
        seeds = np.random.default_rng([self.seed, epoch, step]).integers(2**31, size=len(examples))
        return [replace(example, seed=int(seed)) for example, seed in zip(examples, seeds, strict=True)]
