"""A row as preference training sees it: only its last answer is judged, and a pair has two."""

from dataclasses import replace

from qlora_kit.data.conversation import Conversation, Message
from qlora_kit.data.rows.messages import link_calls
from qlora_kit.errors import UserError


def sides_of(conversation: Conversation) -> list[Conversation]:
    messages, rejected = conversation.messages, conversation.rejected
    if not rejected:  # the answer is all that follows the user's last message, tool calls included
        start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        return [_judged_from(start, conversation, messages)]
    if rejected[0]["role"] != "assistant":
        raise UserError("its chosen and its rejected answer don't follow the same prompt.")
    start = len(messages) - conversation.answer_size
    link_calls(other := messages[:start] + rejected)
    return [_judged_from(start, conversation, messages), replace(_judged_from(start, conversation, other), is_bad=True)]


def _judged_from(start: int, conversation: Conversation, messages: list[Message]) -> Conversation:
    learned = [
        index >= start and message["role"] == "assistant" and not message.get("is_refused")
        for index, message in enumerate(messages)
    ]
    return replace(conversation, messages=messages, learned=learned)
