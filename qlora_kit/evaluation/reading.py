"""A test file, read as training would read it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qlora_kit.config import Data, Source
from qlora_kit.console import say
from qlora_kit.data.corpus import Corpus, read_sources
from qlora_kit.data.reading.files import DOCUMENTS, suffix
from qlora_kit.data.reading.sources import open_source
from qlora_kit.data.reading.tables import HeaderCheck
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.vendors import plain_row
from qlora_kit.errors import UserError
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

    def headers(self, path: str, check: HeaderCheck) -> list[str]:
        """None if the first row can't be read. Reading the whole file then gives the reason."""
        with suppress(UserError, StopIteration):
            return list(plain_row(next(open_source(self.source(path), check, False)[0].rows())[1]))
        return []

    def corpus(self, path: str, model: ModelSource, objective: str = "sft") -> Corpus:
        ignore = [*self.ignore, *(model.provenance.ignore if model.provenance else ())]
        data = Data(
            train=[self.source(path)],
            columns=dict(self.columns or self._columns_of_run(path, model, ignore)),
            ignore=ignore,
            system=model.system if self.system is None else self.system,
        )
        try:
            corpus = read_sources(data.train, data, objective, model.chat, model.base.context)
        except UserError as error:
            has_keys = "data.columns" in str(error) or "data.ignore" in str(error)
            raise UserError(
                f"{error} Here those keys are --columns and --ignore." if has_keys else str(error)
            ) from None
        if corpus.left_out:
            example = "{file}, row {row}: {reason}".format(**corpus.left_out[0])
            say(f"{len(corpus.left_out):,} rows are left out, such as {example}.")
        corpus.items = corpus.items[: self.limit]
        return corpus

    def _columns_of_run(self, path: str, model: ModelSource, ignore: list[str]) -> Mapping[Any, Any]:
        """The first of its own that fit the file. Else none, unless the file looks as if it was meant to fit."""
        if not model.provenance or suffix(Path(path)) in DOCUMENTS:
            return {}
        own = [
            Columns(named, ignore) for named in (*model.provenance.source_columns, model.provenance.columns) if named
        ]
        for columns in own:
            if columns.fit(self.headers(path, columns.count_in)):
                return columns.named
        plain = Columns({}, ignore)
        headers = self.headers(path, plain.count_in)
        if plain.fit(headers) and "text" not in plain.layout(headers).shape:
            return {}
        partly_there = [c.named for c in own if not headers or len(c.missing(headers)) < len(c.named)]
        return partly_there[0] if partly_there else {}
