"""What a row means: its columns say which shape it has, and every shape becomes a Conversation or plain text."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from qlora_kit.errors import UserError

Message = dict[str, Any]
MAX_NESTING = 64

# Each shape maps our field to the column that holds it. The first shape whose columns are all present wins.
SHAPES = [
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "input", "completion": "output"},
    {"text": "text"},
]
OPTIONAL = {
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
}
# Beside `text`, one of these suggests an answer, which training on the text alone would silently ignore.
ANSWERS = {"label", "labels", "category", "class", "intent", "sentiment", "target", "summary"}
ANSWERS |= {shape["completion"] for shape in SHAPES if "completion" in shape}
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}


@dataclass
class Conversation:
    messages: list[Message]  # in the form that chat templates take
    learned: list[bool]  # per message
    tools: list[dict[str, Any]] | None = None


def column_name(header: object) -> str:
    return "_".join(str(header).casefold().replace("-", " ").split())


def find_shape(headers: Iterable[str], columns: Mapping[Any, str]) -> dict[str, str]:
    """Which header holds each field."""
    return _find_shape(tuple(headers), tuple(columns.items()))


@lru_cache(maxsize=256)
def _find_shape(headers: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    names = [column_name(header) for header in headers]
    named = {field: column_name(name) for field, name in columns}
    found = f"Columns found: {', '.join(map(str, headers))[:500] or 'none'}."
    if missing := [name for field, name in columns if named[field] not in names and field not in OPTIONAL]:
        raise UserError(f"data.columns names '{missing[0]}', which is not there. {found}")
    free = set(names) - set(named.values())
    for candidate in SHAPES:
        has_named = named.keys() - OPTIONAL.keys() <= candidate.keys()
        if has_named and all(field in named or name in free for field, name in candidate.items()):
            shape = {**candidate, **named}
            break
    else:
        accepted = "; ".join(" + ".join(shape.values()) for shape in SHAPES)
        raise UserError(
            f"the columns match no known shape. {found} Shapes accepted: {accepted}. "
            "Name other columns with data.columns, such as {prompt: my_question, completion: my_answer}."
        )
    if "text" in shape and "text" not in named and (answers := sorted(free & ANSWERS)):
        raise UserError(
            f"it is unclear what to learn. {found} Set data.columns to {{prompt: text, completion: {answers[0]}}} "
            f"to learn '{answers[0]}' from the text, or to {{text: text}} to learn the text itself."
        )
    for field, aliases in OPTIONAL.items():
        if present := [name for name in aliases if name in free and name not in shape.values()]:
            shape.setdefault(field, present[0])
    if repeated := [name for name in shape.values() if names.count(name) > 1]:
        raise UserError(f"two columns are named '{repeated[0]}'. {found}")
    return {field: headers[names.index(name)] for field, name in shape.items() if name in names}


def interpret(row: Any, columns: Mapping[Any, str], system: str | None = None) -> Conversation | str:
    if not isinstance(row, Mapping):
        raise UserError(f"a row must be an object with named fields, not {type(row).__name__}.")
    shape = find_shape(row, columns)
    fields = {field: row[header] for field, header in shape.items()}
    for field, value in fields.items():
        if field not in OPTIONAL and (value is None or value != value):
            raise UserError(f"'{shape[field]}' has no value.")
    if "text" in fields:
        if not isinstance(fields["text"], str):
            raise UserError(f"'{shape['text']}' must be text, not {type(fields['text']).__name__}.")
        return fields["text"]
    turns = _parsed(fields["messages"], "the messages") if "messages" in fields else _exchange(fields)
    if not isinstance(turns, list):
        raise UserError(f"'{shape['messages']}' must be a list of messages.")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    learned = [m["role"] == "assistant" and _weight(turn) for m, turn in zip(messages, turns, strict=True)]
    if (system := _text(fields.get("system")) or system) and not (messages and messages[0]["role"] == "system"):
        messages, learned = [{"role": "system", "content": system}, *messages], [False, *learned]
    _link_calls(messages)
    return Conversation(messages, learned, _tools(fields.get("tools")))


def _exchange(fields: Mapping[str, Any]) -> list[Any]:
    """The messages of a prompt and its completion. Either may already be a list of messages."""
    prompt, completion = fields["prompt"], fields["completion"]
    if _is_messages(prompt):
        turns = [{**turn, "weight": 0} for turn in prompt]
    else:
        turns = []
        for pair in _parsed(fields.get("history") or [], "the history"):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise UserError("the history must be a list of [question, answer] pairs.")
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        question = "\n\n".join(part for part in (_text(prompt), _text(fields.get("input"))) if part.strip())
        if not question:
            raise UserError("the prompt is empty.")
        turns.append({"role": "user", "content": question})
    return turns + (completion if _is_messages(completion) else [{"role": "assistant", "content": _text(completion)}])


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) and "role" in v for v in value)


def _text(value: Any) -> str:
    """Numbers, lists and objects stand as their JSON, which is how a model would have to write them."""
    if value is None or value != value:
        return ""
    return value if isinstance(value, str) else json.dumps(_parsed(value, "a value"), ensure_ascii=False, default=str)


def _parsed(value: Any, what: str) -> Any:
    """A structured value, which a file may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} can't be read as JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [child for children in nested for child in children if not isinstance(child, str)]
    raise UserError(f"the nesting of {what} is over the limit of {MAX_NESTING} levels.")


def _weight(turn: Mapping[str, Any]) -> bool:
    weight = turn.get("weight")
    if weight not in (None, 0, 1):
        raise UserError(f"a message's weight must be 0 or 1, not {weight!r}.")
    return weight != 0


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"message {number} must be an object with a role and content.")
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"message {number} has the unknown role '{speaker}'. Known: {', '.join(ROLES)}.")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise UserError(f"message {number} has no content.")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if others := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
            raise UserError(f"message {number} has a part of type '{others[0]}'; only text can be trained on.")
        content = "".join(part["text"] for part in content)
    message: Message = {"role": ROLES[speaker], "content": _text(content)}
    if calls:
        calls = _parsed(calls, f"the tool call in message {number}")
        message["tool_calls"] = [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := turn.get("reasoning_content") or turn.get("thinking") or turn.get("reasoning"):
        message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _text(reasoning))  # templates differ
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = _text(turn[key])
    return message


def _call(call: Any, number: int) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"the tool call in message {number} has no function name.")
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, f"message {number}'s arguments")
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of the tool call in message {number} must be an object.")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _link_calls(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name: some templates need them, and many files don't."""
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for place, call in enumerate(waiting):
                call["id"] = call["id"] or f"call{index:03}{place:02}"  # Mistral insists on nine characters
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _tools(value: Any) -> list[dict[str, Any]] | None:
    tools = _parsed(value or [], "the tools")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError("the tools must be a list of function schemas.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
