"""From one file's rows to batches of tokenized sequences."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from qlora_kit.console import progress
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.marking import Marked, mark_conversations, mark_texts
from qlora_kit.data.reading.sources import Part
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.shapes import RowReader
from qlora_kit.data.rows.values import as_json
from qlora_kit.data.sides import sides_of
from qlora_kit.data.turns import BLOCK, Turn, Turns
from qlora_kit.errors import UserError

# One record a sequence. A row with nothing to learn has one empty record, so that it can be counted.
SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "learned": pa.large_list(pa.uint8()),
        "row": pa.int64(),
        "opens": pa.bool_(),  # false for the further sequences of a row, which train in the same step
        "length": pa.int64(),
        "first_learned": pa.int64(),  # -1 if none
        "digest": pa.uint64(),  # of its tokens and mask
        "is_bad": pa.bool_(),  # a rejected answer, or one that is labelled as bad
    }
)
BATCH_ROWS, BATCH_CHARACTERS = 1024, 2**21


class Side(NamedTuple):
    turns: list[Turn]
    is_bad: bool


Rendered = str | list[Side]  # plain text; or a conversation, which is two if a pair's answers are compared


@dataclass
class Reading:
    """All that decides which tokens a row becomes."""

    chat: ChatFormat
    columns: Columns
    system: str | None
    tools: list[dict[str, Any]] | None
    learn_all: bool
    text_window: int
    left_out_past: int | None  # tokens of a conversation
    compares: bool  # good answers with bad ones. Otherwise the bad ones are not even rendered.


class Preparation:
    def __init__(self, part: Part, reading: Reading):
        self.part, self.reading = part, reading
        self.reader = RowReader(reading.columns, reading.system, reading.tools)
        self.needs_repairs, self.rejected = False, 0
        self.systems: set[str] = set()  # the conversations' system prompts, up to two. Empty text stands for none.
        self.toolsets: set[str] = set()  # likewise, as JSON

    def notes(self) -> dict[str, Any]:
        columns = {str(header): is_used for header, is_used in self.reader.is_used.items()}
        found = {"needs_repairs": self.needs_repairs, "rejected": self.rejected, "systems": sorted(self.systems)}
        return {"columns": columns, "toolsets": sorted(self.toolsets), **found}

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The tokenizer lets go of the interpreter, so it works on one batch while the next is rendered."""
        with ThreadPoolExecutor(2) as pool:
            waiting: deque[Future[pa.RecordBatch]] = deque()
            for rows, first in self._rendered():
                waiting.append(pool.submit(self._tokenize, rows, first))
                if len(waiting) > 2:
                    yield waiting.popleft().result()
            yield from (batch.result() for batch in waiting)

    def _rendered(self) -> Iterator[tuple[list[Rendered], int]]:
        """Batches of rows, each with the number of its first."""
        pending: list[Rendered] = []
        first, size = 1, 0
        for number, (line, row) in enumerate(progress(f"Reading {self.part.name}", "rows", self.part.rows()), 1):
            try:
                record = self.reader.read(row)
                rendered = record if isinstance(record, str) else self._sides(record)
                size += sum(len(text.encode()) for text in _texts(rendered))
            except (UserError, UnicodeError, RecursionError) as error:
                where = f"row {number}" if line in (None, number) else f"row {number} (line {line})"
                raise UserError(f"{self.part.name}, {where}: {error}") from None
            pending.append(rendered)
            if len(pending) == BATCH_ROWS or size > BATCH_CHARACTERS:
                yield pending, first
                pending, first, size = [], number + 1, 0
        try:
            self.reader.finish()
        except UserError as error:
            raise UserError(f"{self.part.name}: {error}") from None
        if pending:
            yield pending, first

    def _sides(self, conversation: Conversation) -> list[Side]:
        self.rejected += bool(conversation.rejected)
        if self.reading.compares:
            return [Side(self._turns(side), side.is_bad) for side in sides_of(conversation)]
        return [Side([] if conversation.is_bad else self._turns(conversation), conversation.is_bad)]

    def _turns(self, conversation: Conversation) -> list[Turn]:
        chat, most = self.reading.chat, self.reading.left_out_past
        turns = Turns(chat.template, conversation, self.reading.learn_all)
        self.needs_repairs |= turns.script.is_repaired
        if len(self.systems) < 2:
            self.systems.add("".join(m["content"] for m in conversation.messages[:1] if m["role"] == "system"))
        if len(self.toolsets) < 2:
            self.toolsets.add(as_json(conversation.tools))
        if most and len(turns.places) > 2 * BLOCK:  # if its last turn is too long, the others need not be rendered
            last = turns.last()
            if len(chat.encoder.encode([last.context + last.answer])[0]) > most:
                return [last]
        return turns.all()

    def _tokenize(self, rows: list[Rendered], first: int) -> pa.RecordBatch:
        chat, reading = self.reading.chat, self.reading
        texts = iter(mark_texts(chat, [row for row in rows if isinstance(row, str)], reading.text_window))
        conversations = [side.turns for row in rows if not isinstance(row, str) for side in row]
        chats = iter(mark_conversations(chat, conversations, reading.learn_all))
        sequences: list[Marked] = []
        numbers: list[int] = []
        opens: list[bool] = []
        is_bad: list[bool] = []
        for number, row in enumerate(rows, first):
            is_text, before = isinstance(row, str), len(sequences)
            for side in [Side([], False)] if isinstance(row, str) else row:
                marked = next(texts if is_text else chats) or [([], bytearray())]
                sequences += marked
                is_bad += [side.is_bad] * len(marked)
            numbers += [number] * (len(sequences) - before)
            opens += [True] + [is_text] * (len(sequences) - before - 1)
        offsets = np.cumsum([0, *(len(ids) for ids, _ in sequences)])
        ids = np.fromiter(chain.from_iterable(ids for ids, _ in sequences), np.int32, offsets[-1])
        learned = np.frombuffer(b"".join(learned for _, learned in sequences), np.uint8)
        spans = zip(offsets.tolist(), offsets[1:].tolist(), strict=False)
        digests = [xxhash.xxh3_64_intdigest(ids[a:b].tobytes() + learned[a:b].tobytes()) for a, b in spans]
        lists = [pa.LargeListArray.from_arrays(offsets, values) for values in (ids, learned)]
        first_learned = [learned.find(1) for _, learned in sequences]
        return pa.record_batch([*lists, numbers, opens, np.diff(offsets), first_learned, digests, is_bad], SCHEMA)


def _texts(rendered: Rendered) -> list[str]:
    if isinstance(rendered, str):
        return [rendered]
    return [turn.context + turn.answer for side in rendered for turn in side.turns]
