"""A pair given as two texts, each of which starts with the prompt."""

import re

from qlora_kit.data.conversation import Message
from qlora_kit.errors import UserError
from qlora_kit.packing import common_length

SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's hh-rlhf


def as_conversations(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    if SPEAKER.match(chosen) and SPEAKER.match(rejected):
        return _turns(chosen), _turns(rejected)
    shared = chosen[: common_length(chosen.rstrip(), rejected.rstrip())]
    prompt = re.sub(r"(?<=\s)\S+\Z", "", shared)  # the answers start with a whole word, in a script that has words
    if not prompt.strip() or (prompt == shared and not re.search(r"\W", shared) and shared.isascii()):
        raise UserError("it has no prompt, and its two answers don't start with the same words.")
    question = {"role": "user", "content": prompt.strip()}
    one, other = ([question, {"role": "assistant", "content": t[len(prompt) :].strip()}] for t in (chosen, rejected))
    return one, other


def _turns(transcript: str) -> list[Message]:
    _, *parts = SPEAKER.split(transcript)
    speakers, texts = parts[::2], parts[1::2]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": text}
        for speaker, text in zip(speakers, texts, strict=True)
    ]
