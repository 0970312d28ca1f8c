"""`qlora-kit chat`: answers with the template and system prompt used in training."""

import sys
from collections.abc import Iterator
from typing import Any

from transformers import TextStreamer

from qlora_kit.console import printable, say
from qlora_kit.data.conversation import Message
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.shapes import RowReader
from qlora_kit.errors import UserError
from qlora_kit.models import LoadedModel


class Chat:
    def __init__(self, model: LoadedModel, system: str | None, max_new_tokens: int, temperature: float, stream: bool):
        self.model, self.system = model, model.source.system if system is None else system
        self.max_new_tokens, self.temperature, self.stream = max_new_tokens, temperature, stream

    def once(self, prompt: str | list[Message]) -> str:
        return self._answer([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)

    def interactive(self) -> str:
        """Returns the last answer."""
        messages: list[Message] = []
        if sys.stdin.isatty():
            say("Type a message. /clear starts afresh, and Ctrl-D ends.")
        with self.model.engine.ready_to_generate():
            for line in _typed_lines():
                if line == "/clear":
                    messages.clear()
                elif line:
                    messages.append({"role": "user", "content": line})
                    messages.append({"role": "assistant", "content": self._answer(messages)})
        return messages[-1]["content"] if messages else ""

    def _answer(self, messages: list[Message]) -> str:
        chat, window = self.model.chat, self.model.base.context
        prompt = chat.prompt(RowReader(Columns(), self.system).read({"messages": messages}))  # type: ignore[arg-type]
        room = min(self.max_new_tokens, window - len(prompt))
        if room < 1:
            raise UserError(f"The conversation has {len(prompt):,} tokens, and the model's window holds {window:,}.")
        streamer = _Streamer(chat.tokenizer, chat.stop_ids) if self.stream else None
        (ids,) = self.model.engine.generate(
            [prompt], [room], chat.stop_ids, temperature=self.temperature, streamer=streamer
        )
        if len(ids) == room:
            say(f"[cut off at {room:,} tokens]")
        return chat.tokenizer.decode(ids)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return


class _Streamer(TextStreamer):
    """Shows every token but the one that ends the answer: reasoning and tool markup can be special tokens too."""

    def __init__(self, tokenizer: Any, stop_ids: list[int]):
        super().__init__(tokenizer, skip_prompt=True)
        self.stop_ids = stop_ids

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)
