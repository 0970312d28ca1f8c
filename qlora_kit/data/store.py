"""Tokenized rows on disk: written once in batches, then memory-mapped, so that the data is never held in memory."""

import os
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
import transformers
import xxhash
from huggingface_hub.constants import HF_ASSETS_CACHE

from qlora_kit.console import progress
from qlora_kit.data.chat import ChatFormat, Marked
from qlora_kit.data.shapes import interpret
from qlora_kit.data.sources import Part
from qlora_kit.data.template import Turn
from qlora_kit.errors import UserError
from qlora_kit.packing import Example

# One record a sequence. A row with nothing to learn has one empty record, so that it can be counted.
SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "learned": pa.large_list(pa.uint8()),
        "row": pa.int64(),
        "opens": pa.bool_(),  # false for the further sequences of a conversation, which train in the same step
        "length": pa.int64(),
        "first_learned": pa.int64(),  # -1 if none
        "digest": pa.uint64(),  # of its tokens and mask
    }
)
BATCH_ROWS, BATCH_CHARACTERS = 1024, 2**21


@dataclass
class Reading:
    """All that decides which tokens a row becomes."""

    chat: ChatFormat
    columns: Mapping[Any, str]
    system: str | None
    learn_all: bool
    max_length: int


class Store:
    def __init__(self, part: Part, reading: Reading):
        code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        settings = {**vars(reading), "chat": reading.chat.fingerprint}
        key = repr((part.fingerprint, settings, transformers.__version__, tokenizers.__version__))
        path = Path(HF_ASSETS_CACHE, "qlora-kit", xxhash.xxh3_128_hexdigest(code + key.encode()) + ".arrow")
        if not path.exists():
            _write(path, _batches(part, reading))
        self.name = part.name
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        if not len(self.table):
            raise UserError(f"{part.name} has no rows.")

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    def example(self, record: int, max_length: int) -> Example:
        ids, learned = (self.table[name][record].values.to_numpy()[:max_length] for name in ("ids", "learned"))
        return Example(ids, learned.view(bool))


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with pa.ipc.new_file(f"{folder}/partial", SCHEMA) as writer:
            for batch in batches:
                writer.write_batch(batch)
        os.replace(f"{folder}/partial", path)


def _batches(part: Part, reading: Reading) -> Iterator[pa.RecordBatch]:
    """The tokenizer lets go of the interpreter, so it works on one batch while the next is rendered."""
    with ThreadPoolExecutor(2) as pool:
        waiting: deque[Future[pa.RecordBatch]] = deque()
        for rows, first in _rendered(part, reading):
            waiting.append(pool.submit(_tokenize, rows, first, reading))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (batch.result() for batch in waiting)


def _rendered(part: Part, reading: Reading) -> Iterator[tuple[list[str | list[Turn]], int]]:
    """Batches of rows, each with the number of its first."""
    pending: list[str | list[Turn]] = []
    first, size = 1, 0
    rows = progress(f"Reading {part.name}", "rows", part.rows())
    for number, (line, row) in enumerate(rows, 1):
        try:
            record = interpret(row, reading.columns, reading.system)
            rendered = record if isinstance(record, str) else reading.chat.template.turns(record)
            texts = [rendered] if isinstance(rendered, str) else [turn.context + turn.answer for turn in rendered]
            size += sum(len(text.encode()) for text in texts)
        except (UserError, UnicodeError, RecursionError) as error:
            where = f"row {number}" if line in (None, number) else f"row {number} (line {line})"
            raise UserError(f"{part.name}, {where}: {error}") from None
        pending.append(rendered)
        if len(pending) == BATCH_ROWS or size > BATCH_CHARACTERS:
            yield pending, first
            pending, first, size = [], number + 1, 0
    if pending:
        yield pending, first


def _tokenize(rows: list[str | list[Turn]], first: int, reading: Reading) -> pa.RecordBatch:
    texts = iter(reading.chat.mark_texts([row for row in rows if isinstance(row, str)], reading.max_length))
    chats = iter(reading.chat.mark_conversations([row for row in rows if isinstance(row, list)], reading.learn_all))
    sequences: list[Marked] = []
    numbers: list[int] = []
    opens: list[bool] = []
    for number, row in enumerate(rows, first):
        marked = next(texts if isinstance(row, str) else chats) or [([], bytearray())]
        sequences += marked
        numbers += [number] * len(marked)
        opens += [True] + [isinstance(row, str)] * (len(marked) - 1)
    offsets = np.cumsum([0, *(len(ids) for ids, _ in sequences)])
    ids = np.fromiter(chain.from_iterable(ids for ids, _ in sequences), np.int32, offsets[-1])
    learned = np.frombuffer(b"".join(learned for _, learned in sequences), np.uint8)
    spans = zip(offsets.tolist(), offsets[1:].tolist(), strict=False)
    digests = [xxhash.xxh3_64_intdigest(ids[a:b].tobytes() + learned[a:b].tobytes()) for a, b in spans]
    lists = [pa.LargeListArray.from_arrays(offsets, values) for values in (ids, learned)]
    first_learned = [learned.find(1) for _, learned in sequences]
    return pa.record_batch([*lists, numbers, opens, np.diff(offsets), first_learned, digests], SCHEMA)
