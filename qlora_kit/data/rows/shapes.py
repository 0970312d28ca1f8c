"""A row's columns say which shape it has, and every shape becomes a Conversation or plain text."""

from collections.abc import Mapping
from typing import Any

from qlora_kit.data.conversation import Conversation, Message
from qlora_kit.data.rows import vendors
from qlora_kit.data.rows.columns import Columns, Layout, not_there
from qlora_kit.data.rows.leftovers import Leftovers
from qlora_kit.data.rows.messages import MessageReader, link_calls, listed_messages
from qlora_kit.data.rows.templates import is_template
from qlora_kit.data.rows.transcripts import as_conversations
from qlora_kit.data.rows.values import as_flag, column_name, is_empty, is_missing, structured
from qlora_kit.errors import UserError

MOST_COLUMNS_NOTED = 200


class RowReader:
    """For the rows of one file. It notes which columns they use."""

    def __init__(self, columns: Columns, system: str | None = None, tools: list[dict[str, Any]] | None = None):
        """`system` and `tools` are for the conversations that have none."""
        self.columns, self.system, self.tools = columns, system, tools
        self.is_used: dict[str, bool] = {}  # by header

    def read(self, given: Any) -> Conversation | str:
        is_as_named = isinstance(given, Mapping) and self.columns.named and not self.columns.missing(given)
        row = given if is_as_named else vendors.plain_row(given)
        layout = self.columns.layout(row)
        fields = _Row(layout, row, self.columns)
        record = fields.text() if "text" in layout.shape else fields.conversation(self.system, self.tools)
        used = {header for field in fields.read for header in layout.used_by[field]}
        leftovers, own_names = Leftovers(record), vendors.own_names(given, row)
        for header, value in row.items():
            is_used, name = header in used, own_names.get(header, header)
            is_accounted_for = is_used or header in layout.displaced or column_name(header) in self.columns.ignored
            if self.columns.has_answers and not is_accounted_for:  # a prediction keeps all its row's columns
                leftovers.check(header, value)
            if is_used or len(self.is_used) < MOST_COLUMNS_NOTED:
                self.is_used[name] = is_used or self.is_used.get(name, False)
        return record

    def finish(self) -> None:
        """A row may lack an optional column. If all do, its name is a mistake."""
        if self.is_used and (missing := self.columns.missing(self.is_used)):
            raise not_there(next(iter(missing.values())), self.is_used)


class _Row:
    def __init__(self, layout: Layout, row: Mapping[str, Any], columns: Columns):
        self.layout, self.row, self.columns = layout, row, columns
        self.reader = MessageReader(columns.ignored)
        self.read: set[str] = set()  # the fields that have been used

    def _take(self, field: str, is_required: bool = False) -> Any:
        if field not in self.layout.shape:
            return None
        self.read.add(field)
        value = self.layout.value(field, self.row)
        if is_required and is_missing(value):
            raise UserError(f"'{self.layout.shape[field]}' has no value.")
        return value

    def _text(self, field: str) -> str:
        return self.reader.text(self._take(field), f"the {field}")

    def text(self) -> str:
        text = self._take("text", is_required=True)
        if not isinstance(text, str):
            raise UserError(f"'{self.layout.shape['text']}' must be text, not {type(text).__name__}.")
        return text

    def conversation(self, default_system: str | None, default_tools: list[dict[str, Any]] | None) -> Conversation:
        opening, answer, first_learned, rejected = self._messages()
        messages = opening + answer
        learned = [
            index >= first_learned and message["role"] == "assistant" and not message.get("is_refused")
            for index, message in enumerate(messages)
        ]
        is_pair = "prompt" in self.read and isinstance(self._take("prompt"), str)
        is_pair &= len(messages) == 1 + self.columns.has_answers
        system, has_own = self._text("system"), bool(messages) and messages[0]["role"] == "system"
        if system and has_own and system.strip() != messages[0]["content"].strip():
            raise UserError("it has two system prompts: a column, and its first message. Put one in data.ignore.")
        if (system or default_system) and not has_own:
            messages, learned = [{"role": "system", "content": system or default_system}, *messages], [False, *learned]
        link_calls(messages)
        variables = structured(self._take("variables") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise UserError("chat_template_kwargs must be an object.")
        tools = self._tools() or default_tools
        return Conversation(messages, learned, tools, variables, is_pair, self._is_bad(), rejected, len(answer))

    def _messages(self) -> tuple[list[Message], list[Message], int, list[Message]]:
        """Those before the last answer, that answer, the index from which answers are learned, and the rejected one."""
        if "messages" not in self.layout.shape:
            opening, first_learned = self._prompt()
        else:
            turns = structured(self._take("messages", is_required=True), "the messages")
            if not isinstance(turns, list):
                raise UserError(f"'{self.layout.shape['messages']}' must be a list of messages.")
            opening, first_learned = self.reader.read(turns), 0
        is_answered = "messages" in self.read and (not opening or opening[-1]["role"] == "assistant")
        rejected = self._answer("rejected") if not is_empty(self._take("rejected")) else []
        if "completion" not in self.layout.shape or (is_answered and "completion" not in self.columns.named):
            return opening[:-1], opening[-1:], first_learned, _after(opening[:-1], rejected)
        answer = self._answer("completion")
        if not opening:
            if len(answer) == len(rejected) == 1:
                answer, rejected = as_conversations(answer[0]["content"], rejected[0]["content"])
            opening = [message for message, _ in _while_same(answer[:-1], rejected)]
            if not opening:
                raise UserError("it has no prompt, and its two answers don't start with the same messages.")
        elif answer[0]["role"] != "assistant" and "prompt" in self.read and len(opening) == 1:
            repeated = [index for index, message in enumerate(answer) if message == opening[0]]
            opening = answer[: repeated[-1] + 1] if repeated else opening  # with a system prompt or turns before it
        return opening, _after(opening, answer), len(opening) if rejected else first_learned, _after(opening, rejected)

    def _prompt(self) -> tuple[list[Message], int]:
        """With the index from which answers are learned: those of a history are, and those of a prompt are not."""
        if "prompt" not in self.layout.shape:
            return [], 0
        prompt = self._take("prompt", is_required=True)
        if turns := self._listed("prompt", prompt):
            messages = self.reader.read(turns)
            return messages, len(messages)
        history = structured(self._take("history") or [], "the history")
        if not (isinstance(history, list) and (listed_messages(history) or all(map(_is_pair, history)))):
            raise UserError("the history must be a list of [question, answer] pairs, or of messages.")
        turns = [{"user": turn[0], "assistant": turn[1]} if _is_pair(turn) else turn for turn in history]
        question = "\n\n".join(part for part in (self._text("prompt"), self._text("input")) if part.strip())
        if not question:
            raise UserError("the prompt is empty.")
        return [*self.reader.read(turns), {"role": "user", "content": question}], 0

    def _answer(self, field: str) -> list[Message]:
        if turns := self._listed(field, self._take(field, is_required=True)):
            return self.reader.read(turns)
        return [{"role": "assistant", "content": self._text(field)}]

    def _listed(self, field: str, value: Any) -> list[Any] | None:
        """What a template has put together is text, whatever it looks like."""
        spec = self.layout.shape[field]
        is_made = isinstance(value, str) and is_template(spec)
        return None if is_made or isinstance(spec, dict) else listed_messages(value)

    def _tools(self) -> list[dict[str, Any]] | None:
        tools: list[dict[str, Any]] = []
        for value in [self._take("tools"), *self.reader.tools]:
            listed = [] if is_empty(value) else structured(value, "the tools")
            if not isinstance(listed, list):
                raise UserError("the tools must be a list of function schemas.")
            for tool in listed:
                tools += [plain for plain in vendors.plain_tools(structured(tool, "a tool")) if plain not in tools]
        return tools or None

    def _is_bad(self) -> bool:
        """A `label` that the user hasn't named counts only if it is true or false. Any other is a leftover."""
        label, is_named = self._take("label"), "label" in self.columns.named
        flag = bool(int(float(label))) if is_named and str(label) in ("0", "1", "0.0", "1.0") else as_flag(label)
        if flag is None and is_named:
            raise UserError(f"the label must be true or false, or 1 or 0, not {label!r}.")
        if flag is None:
            self.read.discard("label")
        return flag is False


def _is_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2


def _while_same(one: list[Message], other: list[Message]) -> list[tuple[Message, Message]]:
    pairs = list(zip(one, other, strict=False))
    return pairs[: next((index for index, (a, b) in enumerate(pairs) if a != b), None)]


def _after(opening: list[Message], answer: list[Message]) -> list[Message]:
    """An answer may be given as the whole conversation."""
    return answer[len(opening) :] if len(answer) > len(opening) and answer[: len(opening)] == opening else answer
