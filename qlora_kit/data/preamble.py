"""Jinja that goes before a chat template, so that what training was told travels with it to wherever it is served."""

import json
import re
from collections.abc import Mapping
from typing import Any

from qlora_kit.data.tokens import ESCAPE

# Templates are compiled with `trim_blocks`, so the line break after a tag or a comment is not written.
START, END = "{# qlora-kit: what training adds to the template starts here #}\n", "{# qlora-kit: and ends here #}\n"
WORD_JOINER = "\u2060"  # It has no width. Other programs know nothing of our escape, so this breaks a token's spelling.


def defaults(arguments: Mapping[str, Any]) -> str:
    return "".join(f"{{% set {key} = {key} | default({literal(value)}) %}}\n" for key, value in arguments.items())


def additions(system: str | None, repairs: str) -> str:
    if system:
        repairs = (
            "{%- if not messages or messages[0]['role'] not in ['system', 'developer'] -%}\n"
            f"    {{%- set messages = [{{'role': 'system', 'content': {literal(system)}}}] + messages -%}}\n"
            f"{{%- endif -%}}\n{repairs}"
        )
    return START + repairs + END if repairs else ""


def without_additions(template: str) -> str:
    """The kit makes them anew, for the system prompt and the data at hand."""
    return re.sub(f"{re.escape(START)}.*?{re.escape(END)}", "", template, count=1, flags=re.DOTALL)


def system_in(template: str) -> str | None:
    """The one that `additions` has put there."""
    found = re.match(r".*\n.*?'content': '((?:[^'\\]|\\.)*)'}] \+ messages", template.partition(START)[2])
    if not found:
        return None
    line_ends = {"n": "\n", "r": "\r"}
    return re.sub(r"\\(.)", lambda escape: line_ends.get(escape[1], escape[1]), found[1]).replace(WORD_JOINER, "")


def literal(value: Any) -> str:
    """With only those escapes that every engine of Jinja knows."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if not isinstance(value, str):
        return "none" if value is None else json.dumps(value)
    escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", ESCAPE: WORD_JOINER}
    return "'" + value.translate(str.maketrans(escapes)) + "'"
