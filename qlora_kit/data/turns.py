"""Which text each answer of a conversation is, and in which context it is learned.

An answer's context is always the template's own generation prompt for the turns before it. The answer is what the
template writes after that prompt, up to and including the token that ends the turn.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from qlora_kit.data.conversation import REASONING_KEYS, Conversation, Message
from qlora_kit.data.template import Script, Template
from qlora_kit.data.tokens import ANCHOR
from qlora_kit.errors import UserError
from qlora_kit.packing import common_length

BLOCK = 8  # answers. A conversation with many more is rendered so many at a time.


@dataclass
class Turn:
    context: str  # if it `follows`, only what comes after the answer before it
    answer: str  # ends with `end`
    end: str
    rest: str  # what the template writes after that, such as a newline
    follows: bool = False
    skipped: list[tuple[int, int]] = field(default_factory=list)  # spans of the answer that are not to be learned


class Turns:
    """Of one conversation."""

    def __init__(self, template: Template, conversation: Conversation, learn_all: bool = False):
        self.template, self.is_templated = template, _is_templated(template, conversation)
        self.conversation = conversation
        self.script: Script = template.script(_without_typed_ends(template, conversation))
        self.places = [  # an answer that opens the conversation has no context, and is never generated
            index
            for index, message in enumerate(self.script.messages)
            if index and (message["content"].strip() or "tool_calls" in message)
            if self.script.learned[index]
            or (learn_all and message.get("is_refused") and message["role"] == "assistant")
        ]

    def all(self) -> list[Turn]:
        if self.is_templated:
            return self._as_given()
        if not self.places:
            return []
        last = self.last()
        self._check_that_all_is_there(last.context)
        if len(self.places) > 2 * BLOCK:
            turns = list(self._in_blocks())
            are_chained = all(turn.follows for turn in turns[1:])
            if are_chained and "".join(turn.context + turn.answer for turn in turns) == last.context + last.answer:
                return turns
        return self._chained([*(self._turn(self.script.messages, place) for place in self.places[:-1]), last])

    def last(self) -> Turn:
        return self.alone(self.places[-1])

    def alone(self, place: int) -> Turn:
        """With the whole of its context."""
        return self._as_given()[0] if self.is_templated else self._turn(self.script.messages, place)

    def _as_given(self) -> list[Turn]:
        """A prompt and a completion that someone has put through the template already."""
        *system, prompt, answer = _without_typed_ends(self.template, self.conversation).messages
        if system:
            raise UserError("its prompt is already written in the chat template, so it can't take a system prompt.")
        end, bos = self.template.end, str(self.template.variables.get("bos_token") or "")
        needs_bos = self.template.render(self.script, self.script.messages[:1], True).startswith(bos)
        context = bos + prompt["content"].removeprefix(bos) if needs_bos else prompt["content"]
        return [Turn(context, answer["content"] + end, end, "")] if answer["content"].strip() else []

    def _in_blocks(self) -> Iterator[Turn]:
        """In linear time: each block of answers is rendered after the conversation's start, without what lies between.

        That gives the same text if the template only ever appends, which the caller checks.
        """
        messages = self.script.messages
        start = messages[
            : next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
        ]
        for first in range(0, len(self.places) - 1, BLOCK):
            places = self.places[first : first + BLOCK + 1]  # it shares one answer with the block before
            resumed = places[0] if first else len(start)
            shortened = start + messages[resumed : places[-1] + 1]
            turns = self._chained([self._turn(shortened, place - resumed + len(start)) for place in places])
            yield from turns[1:] if first else turns

    def _chained(self, turns: list[Turn]) -> list[Turn]:
        chained = turns[:1]
        for before, turn in pairwise(turns):
            so_far = before.context + before.answer
            if turn.context.startswith(so_far) and self.template.encoder.starts_afresh_at(before.end):
                turn = replace(turn, context=turn.context[len(so_far) :], follows=True)
            chained.append(turn)
        return chained

    def _turn(self, messages: list[Message], place: int) -> Turn:
        template, message = self.template, messages[place]
        context = template.render(self.script, messages[:place], prompt=True)
        answer, follows = self._answer(context, messages[:place], message)
        thought, _, visible = message["content"].rpartition("</think>")
        reasoning = message.get("reasoning_content", thought.replace("<think>", "", 1)).strip()
        is_thinking = context.rstrip().endswith("<think>")
        if is_thinking and not follows:
            answer = answer.lstrip().removeprefix("<think>").lstrip()
        if reasoning and not is_thinking and (not follows or context.rstrip().endswith("</think>")):
            raise UserError(f"the answer has reasoning, but {template.name} has thinking off. See data.template_args.")
        if (is_thinking and "</think>" not in answer) or reasoning not in answer:
            answer = ("" if is_thinking else "<think>\n") + f"{reasoning}\n</think>\n\n{answer}"
        if visible.strip() not in answer:
            raise UserError(f"{template.name} leaves out or changes part of an answer: {visible.strip()[:80]!r}.")
        for call in message.get("tool_calls", ()):
            self._check_is_in(answer, _texts([call["function"]["name"], call["function"]["arguments"]]), "a tool call")
        end = template.call_end if "tool_calls" in message else template.end
        body, found, rest = answer.rpartition(end)
        turn = Turn(context, body + end, end, rest) if found else Turn(context, answer + end, end, "")
        turn.skipped = _skipped(message, turn.answer)
        return turn

    def _answer(self, context: str, before: list[Message], message: Message) -> tuple[str, bool]:
        """With whether the finished turn starts as its prompt does."""
        render, script = self.template.render, self.script
        whole = render(script, [*before, message])
        if whole.startswith(context):
            return whole[len(context) :], True
        if any("thinking" in earlier for earlier in before):  # a finished turn may drop the reasoning that led to it
            thoughtless = [{key: m[key] for key in m if key not in REASONING_KEYS} for m in before]
            prompt, finished = render(script, thoughtless, prompt=True), render(script, [*thoughtless, message])
            if finished.startswith(prompt):
                return finished[len(prompt) :], True
        other = render(script, [*before, {"role": "assistant", "content": ANCHOR}])  # so find it by changing it
        return whole[common_length(whole, other) :], False

    def _check_that_all_is_there(self, context: str) -> None:
        """Answers that are learned have been looked for in their own turns."""
        end = 0
        for index, message in enumerate(self.script.messages[: self.places[-1]]):
            if not (self.script.learned[index] and index) and "tool_calls" not in message:
                text = message["content"].rpartition("</think>")[2].strip()
                if (found := context.find(text, end)) >= 0:
                    end = found
                else:
                    self._check_is_in(context, [text], f"the {message['role']}'s message {index + 1}")
        for tool in self.script.variables["tools"] or ():
            self._check_is_in(context, _texts(tool["function"].get("name")), "a tool")

    def _check_is_in(self, rendered: str, texts: list[str], what: str) -> None:
        """A template may quote or escape a text, and take a switch such as /think out of it."""
        for text in texts:
            if text not in rendered:
                words = re.findall("[A-Za-z0-9]+", re.sub(r"/(no_)?think\b", "", text))
                if sum(word not in rendered for word in words[:50]) > len(words[:50]) / 10:
                    raise UserError(f"{self.template.name} leaves out {what}: {text[:80]!r}.")


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _skipped(message: Message, answer: str) -> list[tuple[int, int]]:
    if message.get("is_refused"):
        return [(0, len(answer))]
    spans, end = [], max(0, answer.rfind(message["content"].strip())) if "pieces" in message else 0
    for text, is_learned in message.get("pieces", ()):
        start = answer.find(text.strip(), end)
        if start < 0:
            raise UserError(f"the template changes a part of an answer, so it can't be told apart: {text[:80]!r}.")
        end = start + len(text.strip())
        if not is_learned:
            spans.append((start, end))
    return spans


def _is_templated(template: Template, conversation: Conversation) -> bool:
    """Whether a pair's prompt starts as the template does, and has the template's opening of an answer."""
    if not conversation.is_pair:
        return False
    prompt, answer = (message["content"] for message in conversation.messages[-2:])
    opening = template.after_question.partition("<think>")[0].strip()
    starts = [*template.frame_tokens, template.before_question]
    is_marked = bool(template.encoder.control.search(opening))
    return is_marked and opening in prompt + answer and prompt.lstrip().startswith(tuple(filter(None, starts)))


def _without_typed_ends(template: Template, conversation: Conversation) -> Conversation:
    """Many files end each answer with the end token. The template writes the real one."""
    ends, messages = (template.end, *template.declared_stops), list(conversation.messages)
    for index, message in enumerate(messages):
        content = message["content"]
        while message["role"] == "assistant" and content.rstrip().endswith(ends):
            content = content.rstrip().removesuffix(next(end for end in ends if content.rstrip().endswith(end)))
            messages[index] = message | {"content": content}
    return replace(conversation, messages=messages)
