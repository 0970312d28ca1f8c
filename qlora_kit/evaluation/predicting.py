"""`qlora-kit predict`: the model's answer to each row, in the rows' order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from qlora_kit.config import Source
from qlora_kit.console import listed, progress, say
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.reading.sources import open_source
from qlora_kit.data.rows.vendors import plain_row
from qlora_kit.data.turns import Turns
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.errors import UserError
from qlora_kit.evaluation.prediction_file import PredictionFile, Predictions
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.evaluation.scoring import encode
from qlora_kit.models import LoadedModel, ModelSource

ADDED = ("prediction", "prediction_cut")  # columns
WINDOW, WINDOW_TOKENS = 2048, 2**21  # of the rows that are in memory together

Row = dict[str, Any]


@dataclass
class Writing:
    max_new_tokens: int
    temperature: float
    seed: int | None


class Predictor:
    def __init__(self, data: Any, model: ModelSource, how: HowToRead, writing: Writing):
        """`data` is a path, or rows. All of it is checked here, before any weights load."""
        self.model, self.writing, self.limit = model, writing, how.limit
        if isinstance(data, list | tuple):
            data = [{"prompt": row} if isinstance(row, str) else row for row in data]
        source = how.source(data) if isinstance(data, str) else Source(path="<rows>", rows=data)
        self.reader = how.row_reader(source, model, has_answers=False)
        self.parts = open_source(source, self.reader.columns.count_in, is_training=False)
        self.count, headers, prompts = 0, dict[str, None](), xxhash.xxh3_128()
        for row, prompt in progress("Checking", "rows", self._rows()):
            self.count += 1
            headers |= dict.fromkeys(row)
            prompts.update(repr(prompt).encode())
        self.reader.finish()
        if taken := headers.keys() & set(ADDED):
            raise UserError(f"The rows already have a column '{min(taken)}'. Rename it, so that it is not lost.")
        if not self.count and isinstance(data, str):
            raise UserError(f"{data} has no rows.")
        if unused := [name for name, is_used in self.reader.is_used.items() if not is_used]:
            say(f"The model is not shown these columns: {listed(unused)}.")
        self.headers, self.prompts = [*headers, *ADDED], prompts.hexdigest()

    def to_list(self, model: LoadedModel) -> list[Row]:
        rows: list[Row] = []
        self._run(model, 0, rows.append)
        return rows

    def to_file(self, load: Callable[[], LoadedModel], path: Path) -> Predictions:
        job = {"data": [part.fingerprint for part in self.parts], "prompts": self.prompts}
        job |= {"model": self.model.fingerprint, "settings": repr(self.writing)}
        with PredictionFile(path, self.headers, job) as file:
            if file.rows:
                say(f"{path} has {file.rows:,} of the {self.count:,} rows already.")
            if file.rows < self.count:
                self._run(load(), file.rows, file.add)
                file.finish()
        return Predictions(path, file.rows, file.cut)

    def _run(self, model: LoadedModel, done: int, take: Callable[[Row], None]) -> None:
        rows = islice(enumerate(self._rows()), done, None)
        with model.engine.ready_to_generate(), progress("Predicting", "rows", total=self.count - done) as bar:
            while window := list(self._window(rows)):
                self._answer(model, window, take, bar.update)
        if any(part.has_changed() for part in self.parts):
            raise UserError("The data changed while it was being read, so the predictions may be of either version.")

    def _window(self, rows: Iterator[tuple[int, tuple[Row, list[int]]]]) -> Iterator[tuple[Row, Answer]]:
        tokens = 0
        for index, (row, prompt) in islice(rows, WINDOW):
            room = min(self.writing.max_new_tokens, self.model.base.context - len(prompt))
            yield row, Answer(prompt, room, xxhash.xxh32_intdigest(f"{self.writing.seed} {index}".encode()))
            if (tokens := tokens + len(prompt)) > WINDOW_TOKENS:
                return

    def _answer(
        self,
        model: LoadedModel,
        window: list[tuple[Row, Answer]],
        take: Callable[[Row], None],
        tick: Callable[..., Any],
    ) -> None:
        waiting = window[::-1]

        def hand_over(latest: Answer) -> None:
            tick(int(latest.is_done))
            while waiting and waiting[-1][1].is_done:
                row, answer = waiting.pop()
                take(row | dict(zip(ADDED, (model.chat.tokenizer.decode(answer.ids), answer.is_cut), strict=True)))

        rule = Rule(model.chat.stop_ids, self.writing.temperature, hand_over)
        model.engine.generate([answer for _, answer in window], rule)

    def _rows(self) -> Iterator[tuple[Row, list[int]]]:
        """Each with its prompt."""
        numbered = ((part, number, row) for part in self.parts for number, (_, row) in enumerate(part.rows(), 1))
        for part, number, row in islice(numbered, self.limit):
            try:
                prompt = self._prompt(row)
            except (UserError, UnicodeError, RecursionError) as error:
                raise UserError(f"{part.name}, row {number}: {error}") from None
            yield dict(row if isinstance(row, Mapping) else plain_row(row)), prompt

    def _prompt(self, row: Any) -> list[int]:
        chat, window, conversation = self.model.chat, self.model.base.context, self.reader.read(row)
        assert isinstance(conversation, Conversation)
        messages = list(conversation.messages)
        while messages and messages[-1]["role"] == "assistant":  # the row's own answer
            messages.pop()
        if all(message["role"] == "system" for message in messages):
            raise UserError("it has nothing to answer.")
        if self.model.provenance and not self.model.provenance.has_conversations:  # so it goes on with plain text
            (prompt,) = encode(chat, ["\n\n".join(message["content"] for message in messages)])
        else:
            answered = [*messages, {"role": "assistant", "content": "Answer"}]
            learned = [False] * len(messages) + [True]
            (turn,) = Turns(chat.template, replace(conversation, messages=answered, learned=learned)).all()
            (prompt,) = chat.encoder.encode([turn.context])
        if len(prompt) >= window:
            raise UserError(f"its prompt has {len(prompt):,} tokens, and the model's window holds {window:,}.")
        return prompt
