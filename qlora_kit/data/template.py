"""A chat template, used unedited: what it can express, and which text each answer is.

An answer's context is always the template's own generation prompt for the turns before it. The answer is what the
template writes after that prompt, up to and including the token that ends the turn.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from qlora_kit.data.shapes import Conversation, Message
from qlora_kit.data.tokens import ANCHOR, Encoder
from qlora_kit.errors import UserError

# A made-up conversation, whose texts are easy to find in whatever the template makes of it.
SYSTEM = {"role": "system", "content": "Qsystem"}
USER = {"role": "user", "content": "Quser"}
ANSWER = {"role": "assistant", "content": "Qanswer"}
FUNCTION = {"name": "qname", "arguments": {"key": "Qvalue"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00100", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "Qresult", "name": "qname", "tool_call_id": "call00100"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "qname", "description": "Qtool", "parameters": PARAMETERS}}]


@dataclass
class Turn:
    context: str
    answer: str  # ends with `end`
    end: str
    rest: str  # what the template writes after that, such as a newline


class Template:
    def __init__(self, tokenizer: Any, name: str, stop_tokens: Sequence[str], today: datetime):
        # The program that `apply_chat_template` runs, called directly: that is faster, and lets a run keep its date.
        self.name, self.today = name, today
        self.variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": today.strftime}
        try:
            self.compiled = _compile_jinja_template(tokenizer.chat_template)
        except TemplateError as error:
            raise UserError(f"{name} is not valid Jinja: {error}") from None
        frame = self.render([USER, ANSWER, USER], prompt=True) + self.render([USER, ANSWER])
        if frame.count("Quser") < 3 or frame.count("Qanswer") < 2:
            raise UserError(f"{name} leaves out the text of plain messages. Give another as data.chat_template.")
        self.encoder = Encoder(tokenizer, frame)
        self.frame_tokens = sorted(set(self.encoder.control.findall(frame)))
        self.declared_stops = list(stop_tokens)

        self.writes_system = self._shows("Qsystem", [SYSTEM, USER])
        self.writes_tools = self._shows("Qtool", [USER], TOOLS)
        self.writes_calls = self._shows("Qvalue", [USER, CALL], TOOLS)
        self.wants_json = not self.writes_calls and self._shows("Qvalue", [USER, _with_json_arguments(CALL)], TOOLS)
        self.writes_results = True  # for `adapt`, while this is being found out
        with_result = self.adapt(Conversation([USER, CALL, RESULT], [False] * 3))
        self.writes_results = self._shows("Qresult", with_result.messages, TOOLS)

        self.end = self._find_end("Qanswer", [USER, ANSWER], USER)
        self.call_end = self._find_end("Qvalue", [USER, CALL], RESULT) if self.writes_calls else self.end

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self.compiled.render(self.variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"{self.name} can't render the conversation: {error}") from None

    def adapt(self, conversation: Conversation) -> Conversation:
        """The conversation with all that the template would leave out or refuse written into its messages as text."""
        turns = list(zip(conversation.messages, conversation.learned, strict=True))
        tools = conversation.tools
        if tools and not self.writes_tools:
            listing = "<tools>\n" + "".join(_json(tool["function"]) + "\n" for tool in tools) + "</tools>"
            system = turns.pop(0)[0]["content"] if turns and turns[0][0]["role"] == "system" else ""
            turns, tools = [({"role": "system", "content": _joined(system, listing)}, False), *turns], None
        messages: list[Message] = []
        learned: list[bool] = []
        follows_folded = False
        for message, is_learned in turns:
            is_folded = not {"system": self.writes_system, "tool": self.writes_results}.get(message["role"], True)
            if is_folded:
                form = "<tool_response>\n{}\n</tool_response>" if message["role"] == "tool" else "{}"
                message = {"role": "user", "content": form.format(message["content"])}
            elif "tool_calls" in message and not self.writes_calls:
                message = _with_json_arguments(message) if self.wants_json else _with_calls_as_text(message)
            if follows_folded and message["role"] == "user":
                messages[-1] = {"role": "user", "content": _joined(messages[-1]["content"], message["content"])}
            else:
                messages.append(message)
                learned.append(is_learned)
            follows_folded = is_folded
        escape = self.encoder.escape
        return Conversation(escape(messages), learned, escape(tools))

    def turns(self, conversation: Conversation) -> list[Turn]:
        """The learned answers. One that opens the conversation has no context, and is never generated."""
        conversation = self.adapt(conversation)
        messages, tools = conversation.messages, conversation.tools
        return [
            self._turn(messages[:index], message, tools)
            for index, message in enumerate(messages)
            if index and conversation.learned[index] and (message["content"].strip() or "tool_calls" in message)
        ]

    def _turn(self, before: list[Message], message: Message, tools: Any) -> Turn:
        context, whole = self.render(before, tools, prompt=True), self.render([*before, message], tools)
        thought, _, visible = message["content"].rpartition("</think>")
        reasoning = message.get("reasoning_content", thought.replace("<think>", "", 1)).strip()
        thinking = context.rstrip().endswith("<think>")
        if follows := whole.startswith(context):
            answer = whole[len(context) :]
        else:  # the prompt differs from how the finished turn starts, so find the answer by changing it
            other = self.render([*before, {"role": "assistant", "content": ANCHOR}], tools)
            answer = whole[len(commonprefix([whole, other])) :]
            answer = answer.lstrip().removeprefix("<think>").lstrip() if thinking else answer
        if reasoning and not thinking and (not follows or context.rstrip().endswith("</think>")):
            raise UserError(f"the answer has reasoning, but {self.name} has thinking off. See data.template_args.")
        if (thinking and "</think>" not in answer) or reasoning not in answer:
            answer = ("" if thinking else "<think>\n") + f"{reasoning}\n</think>\n\n{answer}"
        wanted = [visible.strip(), *(call["function"]["name"] for call in message.get("tool_calls", ()))]
        if lost := [text for text in wanted if text not in answer]:
            raise UserError(f"{self.name} leaves out or changes part of an answer: {lost[0][:80]!r}.")
        end = self.call_end if "tool_calls" in message else self.end
        body, found, rest = answer.rpartition(end)
        return Turn(context, body + end, end, rest) if found else Turn(context, answer + end, end, "")

    def last_message(self, context: str) -> str:
        """The user's words at the end of a rendered context, for showing."""
        before, _, after = self.render([USER, ANSWER, USER], prompt=True).rpartition("Quser")
        opening = before.rpartition(self.end)[2].strip()
        return (context.rpartition(opening)[2] if opening else context).removesuffix(after).strip()

    def _shows(self, text: str, messages: list[Any], tools: Any = None) -> bool:
        try:
            return text in self.render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        except UserError:
            return False

    def _find_end(self, last_text: str, messages: list[Any], reply: Message) -> str:
        """The token that ends this kind of turn. Some templates write none, and stop at the next speaker's."""
        tools = TOOLS if reply is RESULT else None
        tail = self.render(messages, tools).rpartition(last_text)[2]
        longer = [*messages, reply]
        if self._shows(last_text, longer, tools):
            later = self.render(longer, tools, prompt=True).rpartition(last_text)[2].partition(reply["content"])[0]
        else:
            later = ""
        stops = re.compile("|".join(map(re.escape, self.declared_stops)) or "(?!)")
        found = stops.search(tail) or self.encoder.control.search(tail) or stops.search(later)
        if not (found or self.declared_stops):
            raise UserError(f"Neither {self.name} nor the tokenizer has a token that ends an answer.")
        return found[0] if found else self.declared_stops[0]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _with_json_arguments(message: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _with_calls_as_text(message: Message) -> Message:
    calls = "\n".join(f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"])
    return {key: message[key] for key in message.keys() - {"tool_calls"}} | {
        "content": _joined(message["content"], calls)
    }
