"""The one form that every row of a chat takes, whatever its file looked like."""

from dataclasses import dataclass, field
from typing import Any

# As chat templates take it: `role` and `content`, and perhaps `tool_calls`, `reasoning_content`, `name` and
# `tool_call_id`. Two more keys are ours: `is_refused`, if the file says not to learn it, and `pieces`, a list of
# (text, whether to learn it), if the file says so of some of its parts.
Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ, so a message has all three


@dataclass
class Conversation:
    messages: list[Message]
    learned: list[bool]  # per message
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    is_pair: bool = False  # of a prompt and a completion, both given as text
    is_bad: bool = False  # by its label
    rejected: list[Message] = field(default_factory=list)  # what is worse than the answer that is learned
    answer_size: int = 0  # the last messages, in whose place `rejected` stands
