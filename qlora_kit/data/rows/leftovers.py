"""Columns that nothing reads. One that could change what its row means stops the run."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from qlora_kit.data.conversation import Conversation
from qlora_kit.data.rows.values import as_flag, column_name, is_empty
from qlora_kit.errors import UserError

# By their names alone, these would be part of what the model is asked, however short their values are.
PART_OF_THE_TASK = re.compile(
    r"instructions?|inputs?|context|passage|paragraph|documents?|question|query|prompt|system(_prompt|_message)?|hint"
    r"|history|reasoning|rationale|thinking|choices|options|(choice|option|ending|sol|answer)_?[a-e0-9]|[a-e]"
)
MEDIA_COLUMN = re.compile(r"(image|img|audio|video)s?(_(url|path|file)s?)?")
MEDIA_VALUE = re.compile(r"^data:(image|audio|video)/|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov)$", re.I)
VERDICT_COLUMN = re.compile(
    r"label|kto_tag|thumbs?(_up)?|feedback|vote|verdict|weight|(is_)?(good|correct|accepted|helpful)"
)
BAD_VERDICT = re.compile(r"0(\.0)?|-1|no|bad|wrong|incorrect|rejected|dislike|(thumbs?[ _-]?)?down(vote)?|👎", re.I)
# Of a request to a vendor's API, or of its response.
SETTINGS = frozenset(
    "parallel_tool_calls store stream background usage generationconfig safetysettings inferenceconfig".split()
)
PROSE_WORDS = 5
PROSE_CHARACTERS = 12  # of a script that has no spaces between its words


class Leftovers:
    """Of one row."""

    def __init__(self, record: Conversation | str):
        self.record = record

    def check(self, header: str, value: Any) -> None:
        name = column_name(header)
        if is_empty(value) or name in SETTINGS or not (kind := self._kind(name, value)):
            return
        if kind == "an image or a sound":
            advice = "Only text can be trained on."
        elif kind in ("a true-or-false flag", "a verdict"):
            advice = f"If it is true for good answers and false for bad ones, set data.columns.label={header}."
        elif isinstance(self.record, str):
            advice = f'To learn it too, use a template, such as data.columns.text="{{{header}}}: {{text}}".'
        else:
            advice = (
                f"To show it to the model, name it in data.columns: as `input`, or in a template as `{{{header}}}`."
            )
        raise UserError(
            f"the column '{header}' holds {kind}, and would not be used. {advice} To train without it, set "
            f'data.ignore=["{header}"].'
        )

    def _kind(self, name: str, value: Any) -> str | None:
        if MEDIA_COLUMN.fullmatch(name):
            return "an image or a sound"
        if (
            isinstance(self.record, Conversation)
            and VERDICT_COLUMN.fullmatch(name)
            and BAD_VERDICT.fullmatch(str(value))
        ):
            return "a verdict"
        is_task = bool(PART_OF_THE_TASK.fullmatch(name))
        for leaf, is_listed in _leaves(value):
            if as_flag(leaf) is not None and not self._is_an_answer(leaf):
                return "a true-or-false flag"
            if isinstance(leaf, bytes) or hasattr(leaf, "mode") or (isinstance(leaf, str) and MEDIA_VALUE.search(leaf)):
                return "an image or a sound"
            if not (is_task or isinstance(leaf, str)) or is_empty(leaf):
                continue
            if (is_task or is_listed or _is_prose(leaf)) and not self._repeats(str(leaf), is_task):
                return "a list of texts" if is_listed else "text"
        return None

    def _is_an_answer(self, value: Any) -> bool:
        """The text `False` may be a copy of one."""
        return isinstance(value, str) and _bare(value) in self._said[1]

    def _repeats(self, text: str, is_task: bool) -> bool:
        """An answer may quote a passage that its prompt lacks, so a part of the task must be in the prompt."""
        text, (prompts, answers) = _bare(text), self._said
        if any(text in said for said in (prompts if is_task else prompts + answers)):
            return True
        return all(said in text for said in prompts[-1:] + answers[:1])  # it is the whole row, in another layout

    @cached_property
    def _said(self) -> tuple[list[str], list[str]]:
        """By the others, and by the assistant."""
        if isinstance(self.record, str):
            return [_bare(self.record)], []
        messages = self.record.messages + self.record.rejected
        prompts = [_bare(m["content"]) for m in messages if m["role"] != "assistant"]
        answers = [_bare(m["content"] + m.get("reasoning_content", "")) for m in messages if m["role"] == "assistant"]
        return prompts, answers


def _leaves(value: Any, is_listed: bool = False) -> Iterator[tuple[Any, bool]]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _leaves(item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, is_listed=True)
    else:
        is_list_in_a_cell = isinstance(value, str) and bool(re.fullmatch(r"""\[\s*["'].*["']\s*\]""", value, re.DOTALL))
        yield value, is_listed or is_list_in_a_cell


def _is_prose(text: str) -> bool:
    """As against an id, a date, an address or a tag such as `Open QA`."""
    words = [word for word in text.split() if any(map(str.isalpha, word))]
    is_sentence = len(text.split()) > 1 and bool(words) and text.rstrip().endswith((".", "?", "!"))
    unspaced = re.findall("[\u0e00-\u0e7f\u3001-\u30ff\u4e00-\u9fff]", text[:200])
    return len(words) >= PROSE_WORDS or is_sentence or len(unspaced) >= PROSE_CHARACTERS or "\u3002" in unspaced


def _bare(text: str) -> str:
    """Copies differ in case, spacing and punctuation."""
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
