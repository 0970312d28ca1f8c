"""A file's messages, as chat templates take them."""

import re
from typing import Any

from qlora_kit.data.conversation import REASONING_KEYS, Message
from qlora_kit.data.rows import vendors
from qlora_kit.data.rows.values import Fields, as_flag, as_text, structured
from qlora_kit.data.rows.vendors import Part
from qlora_kit.errors import UserError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
# Trainers' keys for whether a message or a part is learned, and for the opposite.
LEARN_KEYS = (
    "weight",
    "loss",
    "train",
    "training",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "label",
)
SKIP_KEYS = ("masked", "mask")
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""")


def listed_messages(value: Any) -> list[Any] | None:
    """If a prompt or an answer is one message or several, perhaps as text in a cell, then those."""
    if isinstance(value, str):
        if not (_STARTS_LIKE_MESSAGES.match(value) and _NAMES_A_SPEAKER.search(value) and value.rstrip()[-1] in "]}"):
            return None
        value = structured(value, "the messages in a cell")
    turns = value if isinstance(value, list) else [value]
    return turns if vendors.is_responses_items(turns) or (turns and all(map(is_message, turns))) else None


def is_message(value: Any) -> bool:
    """As against an object that only has a key named `role`."""
    if not isinstance(value, dict):
        return False
    has_speaker = str(value.get("role") or value.get("from")).lower() in ROLES
    return has_speaker and bool(value.keys() & {"content", "value", "parts", "tool_calls", "function_call"})


class MessageReader:
    """For one row."""

    def __init__(self, ignored: frozenset[str]):
        self.ignored, self.count = ignored, 0
        self.tools: list[Any] = []  # that messages carry

    def read(self, turns: list[Any]) -> list[Message]:
        messages: list[Message] = []
        is_open = False  # the last answer is a piece of one, which the next may go on with
        for turn in turns:
            self.count += 1
            if not is_open and _is_ours_already(turn):  # as nearly all are, so it pays to see that first
                messages.append({"role": turn["role"], "content": turn["content"]})
                continue
            for plain in vendors.plain_turns(turn):
                fields = Fields(plain, f"message {self.count}", self.ignored)
                speaker = str(fields.take("role", "from")).strip().lower()
                read = self._message(fields, speaker)
                follows_answer = bool(messages) and messages[-1]["role"] == read[0]["role"] == "assistant"
                if follows_answer and (is_open or speaker == "tool_call"):
                    messages[-1] = _one_answer(messages[-1], read.pop(0))
                messages += read
                is_open = speaker == "tool_call" and not messages[-1]["content"] and "tool_calls" not in messages[-1]
        return messages

    def text(self, value: Any, what: str) -> str:
        """Of a column, where a list is parts only if it can be nothing else."""
        if isinstance(value, dict) and "parts" in value and value.keys() <= {"role", "parts"}:  # Gemini's system prompt
            value = value["parts"]
        if not (isinstance(value, list) and value and all(map(_is_surely_a_part, value))):
            return as_text(value)
        parts = self._parts(value, Fields({}, what, self.ignored))
        if any(part["type"] != "text" or not part["is_learned"] for part in parts):
            raise UserError(f"{what} has parts that are more than text. Put them in a message.")
        return "".join(as_text(part["text"]) for part in parts)

    def _message(self, fields: Fields, speaker: str) -> list[Message]:
        """Results of tools, which some vendors put in a user's message, become messages of their own."""
        if speaker not in ROLES:
            raise UserError(f"{fields.what} has the unknown role '{speaker}'. Known: {', '.join(ROLES)}.")
        role, parts = ROLES[speaker], self._content(fields, speaker)
        is_learned = _is_learned(fields)
        known = {"name": fields.take("name"), "tool_call_id": fields.take("tool_call_id", "call_id")}
        if tools := fields.take("tools", "functions"):
            self.tools.append(tools)
        if fields.left.get("type") == "message":
            fields.take("type")
        fields.finish()

        results = [self._result(part, fields) for part in parts if part["type"] == "tool_result"]
        parts = [part for part in parts if part["type"] != "tool_result"]
        if results and not parts:
            return results
        if role != "assistant" and any(part["type"] != "text" for part in parts):
            raise UserError(f"{fields.what} has a tool call or reasoning, and is not the assistant's.")
        message = _assemble(role, parts, is_learned, fields.what)
        return [*results, message | {key: as_text(value) for key, value in known.items() if value}]

    def _content(self, fields: Fields, speaker: str) -> list[Part]:
        content, calls = fields.take("content", "value", "parts", "refusal"), fields.take("tool_calls", "function_call")
        reasoning = fields.take(*REASONING_KEYS)
        if speaker in ("function_call", "tool_call") and not (calls or _are_parts(content)):
            content, calls = "", content
        if content is None and not (calls or reasoning):
            raise UserError(f"{fields.what} has no content.")
        parts: list[Part] = [{"type": "reasoning", "text": reasoning, "is_learned": True}] if reasoning else []
        listed = content if isinstance(content, list) else [content]
        if all(map(_is_surely_a_part, listed)) or (ROLES[speaker] != "tool" and _are_parts(content)):
            parts += self._parts(listed, fields)
        else:
            parts.append({"type": "text", "text": content, "is_learned": True})
        calls = structured(calls or [], f"the tool call in {fields.what}")
        for call in calls if isinstance(calls, list) else [calls]:
            inner = fields.inner(call, "the tool call")
            parts.append(vendors.plain_call(inner) | {"is_learned": True})
            inner.finish()
        return parts

    def _parts(self, values: list[Any], owner: Fields) -> list[Part]:
        parts = []
        for value in values:
            fields = owner.inner({"text": value} if isinstance(value, str) else value, "a part")
            if part := vendors.plain_part(fields):
                parts.append(part | {"is_learned": _is_learned(fields)})
            fields.finish()
        return parts

    def _result(self, part: Part, owner: Fields) -> Message:
        content = part["content"]
        if isinstance(content, list) and all(isinstance(item, dict) and item.keys() == {"json"} for item in content):
            content = "".join(as_text(item["json"]) for item in content)  # Bedrock
        text = ("Error: " if part["is_error"] else "") + self.text(content, f"a tool's result in {owner.what}")
        known = {"name": part["name"], "tool_call_id": part["id"]}
        return {"role": "tool", "content": text} | {key: as_text(value) for key, value in known.items() if value}


def _is_ours_already(turn: Any) -> bool:
    has_two_keys = isinstance(turn, dict) and len(turn) == 2
    return has_two_keys and turn.get("role") in ("system", "user", "assistant") and isinstance(turn.get("content"), str)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(v, dict) and v.keys() & vendors.PART_KEYS for v in content)


def _is_surely_a_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kinds = (*vendors.TEXT_TYPES, *vendors.REASONING_TYPES, "image", "image_url", "input_image", "input_audio")
    if value.get("type") in kinds:
        return len(value) > 1 or "image" in value["type"]
    is_result = value.get("type") in ("tool_result", "function_call_output")
    return is_result or (len(value) == 1 and value.keys() <= vendors.PART_KEYS - {"type"})


def _is_learned(fields: Fields) -> bool:
    is_learned = True
    for key in [key for key in (*LEARN_KEYS, *SKIP_KEYS) if key in fields and key not in fields.ignored]:
        value = fields.take(key)
        flag = bool(value) if value in (0, 1) else as_flag(value)
        if flag is None:
            raise UserError(f"the {key} of {fields.what} must be 0 or 1, or true or false, not {value!r}.")
        is_learned &= flag if key in LEARN_KEYS else not flag
    return is_learned


def _assemble(role: str, parts: list[Part], is_learned: bool, what: str) -> Message:
    pieces = [(as_text(part["text"]), part["is_learned"]) for part in parts if part["type"] == "text"]
    message: Message = {"role": role, "content": "".join(text for text, _ in pieces)}
    calls = [part for part in parts if part["type"] == "tool_call"]
    if calls:
        message["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in calls
        ]
    if reasoning := "\n\n".join(
        as_text(part["text"]) for part in parts if part["type"] == "reasoning" and part["text"]
    ):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if not is_learned or (parts and not any(part["is_learned"] for part in parts)):
        message["is_refused"] = True
    elif any(part["type"] != "text" and not part["is_learned"] for part in parts):
        raise UserError(f"{what} marks a tool call or reasoning as not to be learned. Mark the whole message, or text.")
    elif not all(learned for _, learned in pieces):
        message["pieces"] = pieces
    return message


def _one_answer(first: Message, second: Message) -> Message:
    """From two messages that are pieces of it."""
    if first.get("is_refused") != second.get("is_refused") or "pieces" in first or "pieces" in second:
        raise UserError("an answer and its tool call must be learned both, or neither.")
    answer = first | second | {"content": first["content"] + second["content"]}
    if "tool_calls" in answer:
        answer["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    if "thinking" in first and "thinking" in second:
        answer |= dict.fromkeys(REASONING_KEYS, f"{first['thinking']}\n\n{second['thinking']}")
    return answer


def link_calls(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name: some templates need them, and many files don't."""
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for place, call in enumerate(waiting):
                call["id"] = call["id"] or f"call{index:03}{place:02}"  # Mistral insists on nine characters
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (by_id or by_name or waiting)[0]
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
