"""Templates over columns, in `data.columns`. They only look values up: nothing in a template or a cell is ever run.

"Tier: {Tier}\\n{Body}"          several columns in one text
"{answers.text[0]}"             a nested field
{intent: "{Intent}"}            a JSON object; so is the text '{"intent": "{Intent}"}'
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from qlora_kit.data.rows.values import as_json, as_text, structured
from qlora_kit.errors import UserError

_FIELD = r"\{\s*([^{}\"'\s][^{}\"\n]*?)\s*\}"
_STEP = re.compile(r"\.([^.\[\]]+)|\[([^\[\]]+)\]")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_SCALAR = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|true|false|null")


def is_template(spec: Any) -> bool:
    return not isinstance(spec, str) or "{" in spec


def fields_of(spec: Any) -> Iterator[str]:
    """Such as `Tier` and `answers.text[0]`."""
    if isinstance(spec, str):
        yield from _parts(spec)[1::2]
    elif isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from fields_of(item)


def fill(spec: Any, look_up: Callable[[str], Any]) -> Any:
    """A template that is one field and no more gives that field's value, whatever its type."""
    if isinstance(spec, dict):
        return {key: fill(item, look_up) for key, item in spec.items()}
    if isinstance(spec, list):
        return [fill(item, look_up) for item in spec]
    if not isinstance(spec, str):
        return spec
    parts = list(_parts(spec))
    if len(parts) == 3 and not parts[0] and not parts[2]:
        return look_up(parts[1])
    for place, write in zip(range(1, len(parts), 2), _writers(spec), strict=True):
        parts[place] = write(look_up(parts[place]))
    return "".join(parts)


def follow(value: Any, path: str, field: str) -> Any:
    """`path` is what comes after the column's name in a field: keys after dots, and indices in brackets."""
    if _STEP.sub("", path):
        raise UserError(f"data.columns has the field '{field}', which is not a column with keys and indices.")
    for key, index in _STEP.findall(path):
        value, step = structured(value, f"the value that '{field}' looks into"), key or index
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            raise UserError(f"'{field}' is not there: it has no '{step}'.")
    return value


@cache
def _parts(spec: str) -> tuple[str, ...]:
    """Text, field, text, and so on. If the template has `{{`, doubled braces stand for single ones."""
    pattern = re.compile(r"(\{\{|\}\})|" + _FIELD if "{{" in spec else "()" + _FIELD)
    parts, end = [""], 0
    for found in pattern.finditer(spec):
        parts[-1] += spec[end : found.start()] + (found[1] or "")[:1]
        if found[2]:
            parts += [found[2], ""]
        end = found.end()
    parts[-1] += spec[end:]
    return tuple(parts)


@cache
def _writers(spec: str) -> list[Callable[[Any], str]]:
    """How each field is written. If the template is JSON, no cell may break it."""
    texts = _parts(spec)[::2]
    is_json = False
    with suppress(ValueError):
        is_json = isinstance(json.loads("0".join(texts)), dict | list)
    if not is_json:
        return [as_text] * (len(texts) - 1)
    before = ["0".join(texts[: place + 1]) for place in range(len(texts) - 1)]
    return [_inside_quotes if '"' in _JSON_STRING.sub("", text) else _as_json_value for text in before]


def _inside_quotes(value: Any) -> str:
    return as_json(as_text(value))[1:-1]


def _as_json_value(value: Any) -> str:
    """The template left its quotes off, so a cell that spells a number is one."""
    return value if isinstance(value, str) and _JSON_SCALAR.fullmatch(value) else as_json(value)
