"""`qlora-kit chat`: answers with the template, system prompt and tools used in training."""

import json
import secrets
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TextStreamer

from qlora_kit.console import printable, say
from qlora_kit.data.conversation import Message
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.shapes import RowReader
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.errors import UserError
from qlora_kit.evaluation.measures.calls import calls_in
from qlora_kit.evaluation.measures.texts import without_reasoning
from qlora_kit.evaluation.predicting import Writing
from qlora_kit.models import LoadedModel

PASTE_GAP = 0.05  # seconds. Lines that come closer together than this were not typed.


def read_tools(tools: Any) -> Any:
    """A list of schemas, or a JSON file of one."""
    if tools is None or isinstance(tools, list):
        return tools
    try:
        return json.loads(Path(tools).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read the tools in {tools}: {getattr(error, 'strerror', error)}.") from None


class Chat:
    def __init__(self, model: LoadedModel, system: str | None, tools: Any, writing: Writing, stream: bool):
        self.model, self.system = model, model.source.system if system is None else system
        self.tools = model.source.tools if tools is None else tools
        self.writing, self.stream = writing, stream

    def once(self, prompt: str | list[Message]) -> str:
        return self._answer([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)

    def interactive(self) -> str:
        """Returns the last answer."""
        messages: list[Message] = []
        answer = ""
        if sys.stdin.isatty():
            say("Type a message. /clear starts afresh, and Ctrl-D ends.")
        with self.model.engine.ready_to_generate():
            for text in _typed_messages():
                if text == "/clear":
                    messages.clear()
                elif text:
                    messages.append({"role": "tool" if _unanswered(messages) else "user", "content": text})
                    if not _unanswered(messages):
                        answer = self._answer(messages)
                        messages.append(self._as_message(answer))
                if names := _unanswered(messages):
                    say(f"Type the result of {names[0]}.")
        return answer

    def _as_message(self, answer: str) -> Message:
        calls = calls_in(without_reasoning(answer)) if self.tools else []
        if calls and all(isinstance(given, dict) for _, given in calls):
            return {"role": "assistant", "tool_calls": [{"name": name, "arguments": given} for name, given in calls]}
        return {"role": "assistant", "content": answer}

    def _answer(self, messages: list[Message]) -> str:
        chat, window = self.model.chat, self.model.base.context
        prompt = chat.prompt(RowReader(Columns(), self.system).read({"messages": messages, "tools": self.tools}))  # type: ignore[arg-type]
        room = min(self.writing.max_new_tokens, window - len(prompt))
        if room < 1:
            raise UserError(f"The conversation has {len(prompt):,} tokens, and the model's window holds {window:,}.")
        seed = secrets.randbits(32) if self.writing.seed is None else self.writing.seed
        answer, rule = Answer(prompt, room, seed), Rule(chat.stop_ids, self.writing.temperature)
        if self.stream:
            rule.on_token = _Streamer(chat.tokenizer).show
        self.model.engine.generate([answer], rule)
        if answer.is_cut:
            say(f"[cut off at {room:,} tokens]")
        return chat.tokenizer.decode(answer.ids)


def _unanswered(messages: list[Message]) -> list[str]:
    """The names of the calls that still wait for a result."""
    names: list[str] = []
    for message in messages:
        names = names[1:] if message["role"] == "tool" else [call["name"] for call in message.get("tool_calls", ())]
    return names


def _typed_messages() -> Iterator[str]:
    """In a terminal, pasted lines are one message. From a pipe, each line is one."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  With it, `input` can edit, and takes lines past the terminal's 4,096 bytes.
    with suppress(EOFError):
        while True:
            lines = [input("> " if is_terminal else "")]
            try:
                while is_terminal and select.select([sys.stdin], [], [], PASTE_GAP)[0]:
                    lines.append(input())
            except EOFError:
                yield "\n".join(lines).strip()
                return
            yield "\n".join(lines).strip()


class _Streamer(TextStreamer):
    """Shows special tokens too: reasoning and tool markup can be such."""

    def show(self, answer: Answer) -> None:
        if not answer.has_ended:
            self.put(np.array(answer.ids[-1:]))
        if answer.is_done:
            self.end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)
