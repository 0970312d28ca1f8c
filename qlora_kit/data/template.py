"""A chat template: how it renders a conversation, and which tokens end its answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from qlora_kit.data import preamble
from qlora_kit.data.conversation import Conversation, Message
from qlora_kit.data.repairs import ANSWER, CALL, RESULT, TOOLS, USER, Repairs
from qlora_kit.data.tokens import Encoder
from qlora_kit.errors import UserError


@dataclass
class Script:
    """A conversation that is ready to be rendered, whole or in part."""

    messages: list[Message]
    learned: list[bool]
    variables: dict[str, Any]  # the tools among them
    is_repaired: bool


class Template:
    def __init__(
        self,
        tokenizer: Any,
        name: str,
        text: str,
        arguments: dict[str, Any],
        stop_tokens: Sequence[str],
        today: datetime,
    ):
        self.name, self.today, self.text = name, today, text
        self.variables = {
            **tokenizer.special_tokens_map,
            "documents": None,
            "tools": None,
            "strftime_now": today.strftime,
            **arguments,
        }
        self.plain = self._compile("")
        self.repairs = Repairs(self._shows)
        self.repaired = self._compile(self.repairs.jinja)
        frame = self._sample([USER, ANSWER, USER]) + self._sample([USER, ANSWER])
        if frame.count("Quser") < 3 or frame.count("Qanswer") < 2:
            raise UserError(f"{name} leaves out the text of plain messages. Give another as data.chat_template.")
        self.encoder = Encoder(tokenizer, frame)
        # Control tokens that an argument spells stay text, unless it is there to name one, as `eos_token` is.
        self.arguments = {k: v if k.endswith("_token") else self.encoder.escape(v) for k, v in arguments.items()}
        self.variables |= self.arguments
        frame = self._sample([USER, ANSWER, USER]) + self._sample([USER, ANSWER])
        self.frame_tokens = sorted(set(self.encoder.control.findall(frame)))
        self.declared_stops = list(stop_tokens)
        self.end = self.call_end = self._find_end("Qanswer", [USER, ANSWER], USER)
        if self.repairs.lacks.isdisjoint({"arguments", "calls"}):
            self.call_end = self._find_end("Qvalue", [USER, CALL], RESULT)
        before, _, self.after_question = self._sample([USER, ANSWER, USER]).rpartition("Quser")
        self.before_question = before.rpartition(self.end)[2].strip()

    def _compile(self, repairs: str) -> Any:
        """The program that `apply_chat_template` runs, to call directly: it is faster, and a run keeps its date."""
        try:
            return _compile_jinja_template(preamble.additions(None, repairs) + self.text)
        except TemplateError as error:
            raise UserError(f"{self.name} is not valid Jinja: {error}") from None

    def script(self, conversation: Conversation) -> Script:
        """Control tokens that its messages spell will stay text."""
        turns, escape = self.repairs.rearranged(conversation), self.encoder.escape
        if taken := conversation.variables.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise UserError(f"chat_template_kwargs can't set '{min(taken)}'.")
        variables = escape(conversation.variables | {"tools": conversation.tools})
        messages, learned = escape([message for message, _ in turns]), [is_learned for _, is_learned in turns]
        return Script(messages, learned, variables, self.repairs.are_needed_for(conversation))

    def render(self, script: Script, messages: list[Message], prompt: bool = False) -> str:
        """Those messages, with the script's tools and variables."""
        return self._run(self.repaired if script.is_repaired else self.plain, messages, script.variables, prompt)

    def _run(self, program: Any, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        try:
            return program.render(self.variables | variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"{self.name} can't render the conversation: {error}") from None

    def _sample(self, messages: list[Message], tools: Any = None, program: Any = None) -> str:
        return self._run(program or self.repaired, messages, {"tools": tools}, messages[-1]["role"] != "assistant")

    def _shows(self, repairs: str, texts: list[str], messages: list[Message], tools: Any) -> bool:
        try:
            rendered = self._sample(messages, tools, self._compile(repairs))
        except UserError:
            return False
        return all(text in rendered for text in texts)

    def _find_end(self, last_text: str, messages: list[Any], reply: Message) -> str:
        """The token that ends this kind of turn. Some templates write none, and stop at the next speaker's."""
        tools = TOOLS if reply is RESULT else None
        tail, later = self._sample(messages, tools).rpartition(last_text)[2], ""
        if self._shows("" if tools else self.repairs.jinja, [last_text], [*messages, reply], tools):
            later = self._sample([*messages, reply], tools).rpartition(last_text)[2].partition(reply["content"])[0]
        stops = re.compile("|".join(map(re.escape, self.declared_stops)) or "(?!)")
        found = stops.search(tail) or self.encoder.control.search(tail) or stops.search(later)
        if not (found or self.declared_stops):
            raise UserError(f"Neither {self.name} nor the tokenizer has a token that ends an answer.")
        return found[0] if found else self.declared_stops[0]

    def last_message(self, context: str) -> str:
        """The user's words at the end of a rendered context, for showing."""
        if self.before_question:
            context = context.rpartition(self.before_question)[2]
        return context.removesuffix(self.after_question).strip()
