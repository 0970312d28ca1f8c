"""Values as files hold them: text that may be JSON, numbers as typed, and objects with keys to account for."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qlora_kit.errors import UserError

MAX_NESTING = 64
# Keys of a message, part or call that say nothing about what was said.
HARMLESS = frozenset(
    "id uuid index idx timestamp time created created_at create_time updated_at model status finish_reason stop_reason "
    "stop_sequence usage logprobs signature thought_signature encrypted_content cache_control annotations citations "
    "lang language source message_id parent_id turn turn_id turn_identifier markdown phase".split()
)


class TypedNumber(float):
    """It remembers how it was written: 12.50 is not the same answer as 12.5."""

    text: str

    def __new__(cls, text: str) -> "TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any) -> str:
    """Numbers, lists and objects stand as their JSON, which is how a model would have to write them."""
    if is_missing(value):
        return ""
    if isinstance(value, bytes) or hasattr(value, "mode") or hasattr(value, "get_all_samples"):
        raise UserError("it holds an image, a sound or other bytes, and only text can be trained on.")
    if isinstance(value, str | int | float | list | dict):
        return value if isinstance(value, str) else as_json(structured(value, "a value"))
    return str(value)  # such as a date


def as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.text if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False, default=str)


def structured(value: Any, what: str) -> Any:
    """A list or an object, which a cell may hold as JSON, or as Python prints it."""
    if isinstance(value, str):
        value = _parse(value, what)
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [child for children in nested for child in children if not isinstance(child, str)]
    raise UserError(f"the nesting of {what} is over the limit of {MAX_NESTING} levels.")


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text, parse_float=TypedNumber)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        raise UserError(f"{what} can't be read as JSON: {error}.") from None


def as_flag(value: Any) -> bool | None:
    """True or false, also as a spreadsheet writes them. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


class Fields:
    """An object whose keys must all be accounted for. `camelCase` and `snake_case` are the same key."""

    def __init__(self, value: Any, what: str, ignored: frozenset[str]):
        if not isinstance(value, Mapping):
            raise UserError(f"{what} must be an object, not {type(value).__name__}.")
        self.what, self.ignored = what, ignored
        self.left = {_snake_case(key): item for key, item in value.items() if item is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def take(self, *keys: str) -> Any:
        """Under any of its names. If two hold different things, the second is left to be complained of."""
        found = None
        for key in keys:
            if key in self.left and (is_empty(found) or self.left[key] == found):
                found = self.left.pop(key)
        return found

    def inner(self, value: Any, name: str) -> "Fields":
        return Fields(value, f"{name} in {self.what}", self.ignored)

    def finish(self) -> None:
        for key, value in self.left.items():
            if not (is_empty(value) or key in HARMLESS or key in self.ignored):
                raise UserError(
                    f"{self.what} has the key '{key}', which would not be read. If the model need not see it, list it "
                    "in data.ignore."
                )


def _snake_case(key: Any) -> str:
    key = str(key)
    if key.islower() or key.isupper():
        return key.lower()
    return key[:1].lower() + "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in key[1:])


def spellings(names: list[str]) -> frozenset[str]:
    """For `Fields` and for columns."""
    return frozenset(spelling for name in names for spelling in (_snake_case(name), column_name(name)))


def column_name(header: object) -> str:
    return "_".join(str(header).casefold().replace("-", " ").split())
