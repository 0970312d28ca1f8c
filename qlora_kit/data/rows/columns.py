"""Which column holds what."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qlora_kit.data.rows.templates import fields_of, fill, follow, is_template
from qlora_kit.data.rows.values import column_name, spellings
from qlora_kit.errors import UserError

# Each shape maps our field to the column that holds it. The first shape whose columns are all present wins.
SHAPES = [
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    *({"prompt": prompt, "completion": "chosen"} for prompt in ("instruction", "prompt", "question", "input")),
    {"prompt": "input", "completion": "preferred_output"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "query", "completion": "response"},
    {"prompt": "input", "completion": "output"},
    {"completion": "chosen", "rejected": "rejected"},  # each is a whole conversation
    {"text": "text"},
]
# The same, of rows that a model is to answer.
PROMPT_SHAPES = [
    *SHAPES[:3],
    *({"prompt": prompt} for prompt in ("instruction", "prompt", "question", "query", "input", "text")),
    {"messages": "chosen"},
]
OF_ANSWERS = ("completion", "rejected", "label")  # fields
# What a conversation may have besides, under the first of these names that is there.
OPTIONAL = {
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "label": ("kto_tag", "label"),
    "variables": ("chat_template_kwargs",),
    "completion": ("chosen", "completion", "response", "output", "answer"),  # after messages that end with a question
}
ONLY_WITH_A_PROMPT = ("input", "history")
# Beside `text`, one of these suggests an answer, which training on the text alone would silently ignore.
ANSWERS = {"label", "labels", "category", "class", "intent", "sentiment", "target", "summary"}
ANSWERS |= {shape["completion"] for shape in SHAPES if "completion" in shape}


class UnclearColumns(UserError):
    """They are surely a table's header, but don't say what to learn."""


@dataclass
class Layout:
    """Of the rows that have certain columns."""

    headers: tuple[str, ...]
    shape: dict[str, Any]  # for each field, a header or a template
    used_by: dict[str, list[str]]  # the headers that each field reads
    displaced: set[str]  # headers that a field would have read, had the user not named another

    def value(self, field: str, row: Mapping[str, Any]) -> Any:
        spec = self.shape[field]
        if isinstance(spec, str) and spec in row:
            return row[spec]

        def look_up(name: str) -> Any:
            header, path = _locate(name, self.headers) or ("", "")
            return follow(row[header], path, name)

        return fill(spec, look_up)


@dataclass
class Columns:
    """What the user has said of them."""

    named: Mapping[Any, Any] = field(default_factory=dict)  # data.columns
    ignore: list[str] = field(default_factory=list)
    has_answers: bool = True

    def without_answers(self) -> "Columns":
        named = {name: spec for name, spec in self.named.items() if name not in OF_ANSWERS}
        return Columns({"prompt" if name == "text" else name: spec for name, spec in named.items()}, self.ignore, False)

    @cached_property
    def ignored(self) -> frozenset[str]:
        return spellings(self.ignore)

    @cached_property
    def _layouts(self) -> dict[tuple[str, ...], Layout]:
        return {}

    def fit(self, headers: Iterable[str]) -> bool:
        try:
            return bool(self.layout(headers))
        except UserError:
            return False

    def count_in(self, headers: Iterable[str]) -> int:
        """How many of them would be read. Raises if they make no shape."""
        return len({header for used in self.layout(headers).used_by.values() for header in used})

    def layout(self, headers: Iterable[str]) -> Layout:
        key = tuple(headers)
        if key not in self._layouts:
            if len(self._layouts) > 256:
                self._layouts.clear()
            self._layouts[key] = self._find_layout(key)
        return self._layouts[key]

    def reads_any(self, headers: Iterable[str]) -> bool:
        present = tuple(headers)
        return any(_locate(name, present) for spec in self.named.values() for name in _names(spec, present))

    def missing(self, headers: Iterable[str]) -> dict[str, str]:
        """For each field that is named, a column that it needs and that isn't there."""
        present = tuple(headers)
        return {
            field: name
            for field, spec in self.named.items()
            for name in _names(spec, present)
            if not _locate(name, present)
        }

    def _find_layout(self, headers: tuple[str, ...]) -> Layout:
        missing = self.missing(headers)
        if needed := [name for field, name in missing.items() if field not in OPTIONAL or field == "completion"]:
            raise not_there(needed[0], headers)
        shape: dict[str, Any] = {}
        used_by = {}
        for name, spec in self.named.items():
            if name not in missing:
                used_by[name] = [(_locate(each, headers) or ("", ""))[0] for each in _names(spec, headers)]
                shape[name] = used_by[name][0] if _is_name(spec, headers) else spec
        taken = {header for used in used_by.values() for header in used}
        free = {column_name(h): h for h in headers if h not in taken and column_name(h) not in self.ignored}
        for name, column in self._defaults(free, headers).items():
            shape[name], used_by[name] = free[column], [free[column]]

        names = [column_name(header) for header in headers]
        if repeated := [h for used in used_by.values() for h in used if names.count(column_name(h)) > 1]:
            raise UnclearColumns(f"two columns are named '{column_name(repeated[0])}'. {_found(headers)}")
        usual = {known[name] for name in self.named for known in SHAPES if name == "completion" and name in known}
        usual |= {column for name in missing for column in OPTIONAL[name]}
        return Layout(headers, shape, used_by, {header for name, header in free.items() if name in usual})

    def _defaults(self, free: Mapping[str, str], headers: tuple[str, ...]) -> dict[str, str]:
        """The columns of the fields that the user has not named."""
        main = self.named.keys() & {"messages", "prompt", "completion", "text"}
        shapes = SHAPES if self.has_answers else PROMPT_SHAPES
        for known in shapes:
            fields = known.keys() | ({"completion"} if "messages" in known and "messages" in main else set())
            if main <= fields and all(name in self.named or column in free for name, column in known.items()):
                break
        else:
            accepted = "; ".join(" + ".join(shape.values()) for shape in shapes)
            raise UserError(
                f"the columns match no known shape. {_found(headers)} Shapes accepted: {accepted}. "
                "Name other columns with data.columns, such as {prompt: my_question, completion: my_answer}."
            )
        defaults = {name: column for name, column in known.items() if name not in self.named}
        if "text" in defaults and (answers := sorted(free.keys() & ANSWERS)):
            raise UnclearColumns(
                f"it is unclear what to learn. {_found(headers)} Set data.columns to "
                f"{{prompt: text, completion: {answers[0]}}} to learn '{answers[0]}' from the text, or to "
                "{text: text} to learn the text itself."
            )
        for name, aliases in () if "text" in known else OPTIONAL.items():
            if name in OF_ANSWERS and not self.has_answers:
                continue
            present = [column for column in aliases if column in free and column not in defaults.values()]
            if present and name not in self.named and ("prompt" in known or name not in ONLY_WITH_A_PROMPT):
                defaults.setdefault(name, present[0])
        return defaults


def not_there(name: str, headers: Iterable[str]) -> UserError:
    return UserError(f"data.columns names '{name}', which is not there. {_found(headers)}")


def _found(headers: Iterable[str]) -> str:
    return f"Columns found: {', '.join(map(str, headers))[:500] or 'none'}."


def _is_name(spec: Any, headers: tuple[str, ...]) -> bool:
    return not is_template(spec) or (isinstance(spec, str) and spec in headers)


def _names(spec: Any, headers: tuple[str, ...]) -> list[str]:
    if not _is_name(spec, headers):
        return list(fields_of(spec))
    located = _locate(spec, headers)
    if located and located[1]:
        raise UserError(f"data.columns names '{spec}'. A nested field goes in braces: {json.dumps(f'{{{spec}}}')}.")
    return [spec]


def _locate(name: str, headers: tuple[str, ...]) -> tuple[str, str] | None:
    """The header that a field starts with, and the rest of the field. A header may have dots of its own."""
    by_name = {column_name(header): header for header in headers}
    for end in reversed([*(found.start() for found in re.finditer(r"[.\[]", name)), len(name)]):
        if column_name(name[:end]) in by_name:
            return by_name[column_name(name[:end])], name[end:]
    return None
