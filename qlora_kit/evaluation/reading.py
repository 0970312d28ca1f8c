"""A test file, read as training would read it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from qlora_kit.config import Data, Source
from qlora_kit.console import counted, say
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.corpus import Corpus, read_sources
from qlora_kit.data.reading.files import DOCUMENTS, suffix
from qlora_kit.data.reading.sources import open_source
from qlora_kit.data.reading.tables import HeaderCheck
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.shapes import RowReader
from qlora_kit.data.rows.vendors import plain_row
from qlora_kit.errors import UserError
from qlora_kit.evaluation.questions import Question, questions_in
from qlora_kit.models import ModelSource


@dataclass
class HowToRead:
    """What the user has said. For the rest, a run's own settings apply."""

    limit: int | None = None
    columns: Mapping[Any, Any] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    system: str | None = None
    encoding: str | None = None

    def source(self, path: str) -> Source:
        return Source(path=path, encoding=self.encoding) if self.encoding else Source(path=path)

    def row_reader(self, source: Source, model: ModelSource, has_answers: bool = True) -> RowReader:
        ignore = [*self.ignore, *(model.provenance.ignore if model.provenance else ())]
        columns = (
            Columns(dict(self.columns), ignore) if self.columns else _columns_of_run(source, model, ignore, has_answers)
        )
        system = model.system if self.system is None else self.system
        return RowReader(columns if has_answers else columns.without_answers(), system, model.tools)

    def corpus(self, path: str, model: ModelSource, objective: str = "sft") -> Corpus:
        reader = self.row_reader(self.source(path), model)
        columns = reader.columns
        data = Data(train=[self.source(path)], columns=dict(columns.named), ignore=columns.ignore, system=reader.system)
        try:
            corpus = read_sources(data.train, data, objective, model.chat, model.base.context, tools=reader.tools)
        except UserError as error:
            has_keys = "data.columns" in str(error) or "data.ignore" in str(error)
            raise UserError(
                f"{error} Here those keys are --columns and --ignore." if has_keys else str(error)
            ) from None
        if corpus.left_out:
            example = "{file}, row {row}: {reason}".format(**corpus.left_out[0])
            say(f"Leaving out {counted(len(corpus.left_out), 'row')}, such as {example}.")
        corpus.items = corpus.items[: self.limit]
        return corpus

    def questions(self, path: str, model: ModelSource, corpus: Corpus) -> list[Question]:
        """Of the rows that the corpus has."""
        reader, questions = self.row_reader(self.source(path), model), []
        wanted = set(map(corpus.where, range(len(corpus))))
        for part in open_source(self.source(path), reader.columns.count_in, is_training=False):
            last = max((number for name, number in wanted if name == part.name), default=0)
            for number, (_, row) in enumerate(islice(part.rows(), last), 1):
                if (part.name, number) in wanted and isinstance(record := reader.read(row), Conversation):
                    questions += questions_in(record, model.chat, part.name, number, row)
        return questions


def headers_of(source: Source, check: HeaderCheck) -> list[str]:
    """None if the first row can't be read. Reading the whole file then gives the reason."""
    with suppress(UserError, StopIteration):
        return list(plain_row(next(open_source(source, check, False)[0].rows())[1]))
    return []


def _columns_of_run(source: Source, model: ModelSource, ignore: list[str], has_answers: bool) -> Columns:
    """The first of its own that fit the file. Else none, unless the file looks as if it was meant to fit."""
    every = [*model.provenance.source_columns, model.provenance.columns] if model.provenance else []
    plain, *own = (Columns(named, ignore) for named in [{}, *filter(None, every)])
    if not has_answers:
        plain, *own = (columns.without_answers() for columns in (plain, *own))
    if not own or suffix(Path(source.path)) in DOCUMENTS:
        return plain
    for columns in own:
        if columns.fit(headers := headers_of(source, columns.count_in)):
            # A run on preferences is also tested on files that have only right answers.
            absent = columns.missing(headers).keys() & {"rejected", "label"}
            return replace(columns, named={name: spec for name, spec in columns.named.items() if name not in absent})
    headers = headers_of(source, plain.count_in)
    is_clear = has_answers and plain.fit(headers) and "text" not in plain.layout(headers).shape
    partly_there = [columns for columns in own if not headers or columns.reads_any(headers)]
    return partly_there[0] if partly_there and not is_clear else plain
