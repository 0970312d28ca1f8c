"""The places in a test file where the model is to answer, each with what it should have said."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.marking import mark_conversations
from qlora_kit.data.rows.values import column_name
from qlora_kit.data.turns import Turns
from qlora_kit.packing import Example

ID_COLUMNS = ("id", "uid", "uuid", "custom_id", "idx")

Call = tuple[str, Any]  # a tool's name, and its arguments


@dataclass
class Question:
    file: str
    number: int  # of its row
    row: Any
    asked: str  # the message before the answer
    example: Example  # the prompt, and as learned tokens the reference and its end token
    reference: str
    calls: list[Call]  # that the reference makes
    may_call: bool  # it answers the user, with tools at hand
    is_last: bool  # of its row

    @property
    def id(self) -> Any:
        cells = {column_name(key): self.row[key] for key in self.row} if isinstance(self.row, Mapping) else {}
        names = [*(name for name in ID_COLUMNS if name in cells), *(name for name in cells if name.endswith("_id"))]
        return cells[names[0]] if names else self.number

    @property
    def prompt_ids(self) -> list[int]:
        return self.example.ids[: self.example.targets[0]].tolist()


def questions_in(conversation: Conversation, chat: ChatFormat, file: str, number: int, row: Any) -> list[Question]:
    """Its last answer; and if it has tools, every answer."""
    turns, questions = Turns(chat.template, conversation), []
    has_tools = bool(conversation.tools) or any("tool_calls" in message for message in conversation.messages)
    for place in turns.places if has_tools else turns.places[-1:]:
        before, message = turns.script.messages[place - 1 : place + 1]
        ((ids, learned),) = mark_conversations(chat, [[replace(turns.alone(place), skipped=[])]], False)[0]
        example = Example(np.array(ids, np.int32), np.array(learned, bool))
        reference = chat.tokenizer.decode(example.ids[example.targets[:-1]])
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        may_call, is_last = has_tools and before["role"] == "user", place == turns.places[-1]
        questions.append(Question(file, number, row, before["content"], example, reference, calls, may_call, is_last))
    return questions
