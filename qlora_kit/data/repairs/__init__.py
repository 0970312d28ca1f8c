"""What a chat template would leave out or refuse, written in a form that it keeps.

Each repair is Jinja that goes before the template, and changes `messages` and `tools`. So the template that is saved
with a model writes just what training saw, wherever it is served. Which repairs a template needs is found by trying it
on made-up conversations.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from qlora_kit.data.conversation import REASONING_KEYS, Conversation, Message


def _call(*values: str, text: str = "") -> Message:
    calls = [
        {"id": f"call0010{place}", "type": "function", "function": {"name": "qname", "arguments": {"key": value}}}
        for place, value in enumerate(values)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


# Their texts are easy to find in whatever a template makes of them.
SYSTEM, LATER_SYSTEM = ({"role": "system", "content": text} for text in ("Qsystem", "Qlater"))
USER, OTHER_USER = ({"role": "user", "content": text} for text in ("Quser", "Qother"))
ANSWER, OTHER_ANSWER = ({"role": "assistant", "content": text} for text in ("Qanswer", "Qagain"))
THOUGHT = ANSWER | dict.fromkeys(REASONING_KEYS, "Qthought")
CALL = _call("Qvalue")
RESULT = {"role": "tool", "content": "Qresult", "name": "qname", "tool_call_id": "call00100"}
OTHER_RESULT = {"role": "tool", "content": "Qmore", "name": "qname", "tool_call_id": "call00101"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "qname", "description": "Qtool", "parameters": PARAMETERS}}]

# Whether the template, after some repairs, writes all these texts for those messages and tools.
Shows = Callable[[str, list[str], list[Message], Any], bool]


class Repairs:
    def __init__(self, shows: Shows):
        self.lacks: set[str] = set()  # of the `features`

        def check(feature: str, texts: str, messages: list[Message], tools: Any = None) -> None:
            if not shows(self.jinja, texts.split(), messages, tools):
                self.lacks.add(feature)

        check("plain text", "Quser Qanswer", [USER, ANSWER])
        check("system", "Qsystem", [SYSTEM, USER])
        check("second system", "Qsystem Qlater", [SYSTEM, LATER_SYSTEM, USER])
        check("later system", "Qsystem Qlater", [SYSTEM, USER, ANSWER, LATER_SYSTEM, OTHER_USER])
        check("two questions", "Quser Qother", [USER, OTHER_USER])
        check("two answers", "Qanswer Qagain", [USER, ANSWER, OTHER_ANSWER, USER])
        check("opening answer", "Qanswer", [ANSWER, USER])
        check("reasoning", "Qthought", [USER, THOUGHT])
        if "reasoning" in self.lacks and not shows(self.jinja, ["<think>\nQthought"], [USER, THOUGHT], None):
            self.lacks.remove("reasoning")  # it takes that text out too
        check("tools", "Qtool", [USER], TOOLS)
        check("arguments", "Qvalue", [USER, CALL], TOOLS)
        check("calls", "Qvalue", [USER, CALL], TOOLS)
        check("results", "Qresult", [USER, CALL, RESULT], TOOLS)
        check("text with a call", "Qvalue Qtext", [USER, _call("Qvalue", text="Qtext")], TOOLS)
        check("result of text", "Qresult Qanswer", [USER, _call("Qvalue", text="Qtext"), RESULT, ANSWER], TOOLS)
        check(
            "two calls", "Qvalue Qsecond Qresult Qmore", [USER, _call("Qvalue", "Qsecond"), RESULT, OTHER_RESULT], TOOLS
        )

    def are_needed_for(self, conversation: Conversation) -> bool:
        return not self.lacks.isdisjoint(features(conversation))

    @property
    def jinja(self) -> str:
        folded = {
            "system": "message['role'] == 'system'",
            "later system": "(message['role'] == 'system' and not loop.first)",
            "results": "message['role'] == 'tool'",
            "result of text": "(message['role'] == 'tool' and not kit.follows_call)",
        }
        steps = [
            ("tools", _repair("tools")),
            ("calls", _repair("calls", "true")),
            ("text with a call", _repair("calls", "message['content']")),
            ("reasoning", _repair("reasoning")),
            ("arguments", "" if "calls" in self.lacks else _repair("arguments")),
            ("second system", _repair("joined", "message['role'] == 'system'")),
        ]
        before = "".join(jinja for feature, jinja in steps if feature in self.lacks)
        if conditions := [condition for feature, condition in folded.items() if feature in self.lacks]:
            before += _repair("folded", " or ".join(conditions))
        steps = [
            ("two questions", _repair("joined", "message['role'] == 'user'")),
            ("opening answer", _repair("opening")),
            ("plain text", _repair("parts")),
        ]
        return before + "".join(jinja for feature, jinja in steps if feature in self.lacks)

    def rearranged(self, conversation: Conversation) -> list[tuple[Message, bool]]:
        """Each message with whether it is learned. These change what the model's turns are, so no server needs them."""
        turns = list(zip(conversation.messages, conversation.learned, strict=True))
        if "two answers" in self.lacks:
            turns = _answers_joined(turns)
        if "two calls" in self.lacks:
            turns = _one_call_at_a_time(turns)
        return turns


def features(conversation: Conversation) -> set[str]:
    """What it asks of a template's repairs."""
    roles, found = [message["role"] for message in conversation.messages], {"plain text"}
    neighbours = set(pairwise(roles))
    calls = [message for message in conversation.messages if "tool_calls" in message]
    has = {
        "system": "system" in roles,
        "second system": ("system", "system") in neighbours,
        "later system": "system" in roles[1:],
        "two questions": ("user", "user") in neighbours,
        "opening answer": roles[:1] == ["assistant"] or roles[:2] == ["system", "assistant"],
        "reasoning": any("reasoning_content" in message for message in conversation.messages),
        "tools": bool(conversation.tools),
        "arguments": bool(calls),
        "results": "tool" in roles,
        "text with a call": any(message["content"] for message in calls),
    }
    return found | {feature for feature, is_there in has.items() if is_there}


_SOURCES = {path.stem: path.read_text("utf-8") for path in Path(__file__).parent.glob("*.jinja")}


def _repair(name: str, when: str = "") -> str:
    return _SOURCES[name].replace("WHEN", when)


def _answers_joined(turns: list[tuple[Message, bool]]) -> list[tuple[Message, bool]]:
    joined: list[tuple[Message, bool]] = []
    for message, is_learned in turns:
        before, was_learned = joined[-1] if joined else ({}, None)
        is_plain_answer = before.keys() == {"role", "content"} and before["role"] == "assistant"
        if is_plain_answer and message["role"] == "assistant" and was_learned == is_learned and "pieces" not in message:
            texts = filter(None, (joined.pop()[0]["content"], message["content"]))
            message = message | {"content": "\n\n".join(texts)}
        joined.append((message, is_learned))
    return joined


def _one_call_at_a_time(turns: list[tuple[Message, bool]]) -> list[tuple[Message, bool]]:
    """Each further call becomes an answer of its own, after the result of the one before it."""
    rearranged, waiting = [], list(reversed(turns))
    while waiting:
        message, is_learned = waiting.pop()
        if len(message.get("tool_calls", ())) < 2:
            rearranged.append((message, is_learned))
            continue
        results = []
        while waiting and waiting[-1][0]["role"] == "tool":
            results.append(waiting.pop())
        for call in message["tool_calls"]:
            rearranged.append((message | {"tool_calls": [call]}, is_learned))
            own = [result for result in results if result[0].get("tool_call_id") == call["id"]][:1]
            rearranged += own
            results = [result for result in results if not own or result is not own[0]]
            message = {key: message[key] for key in message.keys() & {"role", "is_refused"}} | {"content": ""}
        rearranged += results
    return rearranged
