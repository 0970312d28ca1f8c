"""Tool calls, read back from the text that a model writes. Each family of templates has its own notation."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from qlora_kit.data.rows.values import structured
from qlora_kit.errors import UserError
from qlora_kit.evaluation.measures.texts import Scores, leaves
from qlora_kit.evaluation.questions import Call

Notation = Callable[[str], list[Call]]
NAME = r"[\w.-]+"
# What stands between a name and its arguments.
NAME_THEN_JSON = re.compile(
    rf"(?:\[TOOL_CALLS\]|functions\.|\uff5c>(?:function<[^>]+>)?|<function=|<tool_call>)\s*({NAME})"
    r"(?:\[CALL_ID\]\w+|:\d+|<\|channel\|>commentary|\s|json|```|\[ARGS\]|>|<[^<>]+>)*$"
)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The outermost objects, each with where it starts."""
    start = 0
    while (start := text.find("{", start)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            start += 1
        else:
            yield start, value
            start = end


def _value(text: Any) -> Any:
    """Text that may spell a number, a list or an object."""
    with suppress(UserError):
        return structured(text, "an argument")
    return text


def _as_objects(text: str) -> list[Call]:
    """{"name": "f", "arguments": {...}}"""
    calls = []
    for _, value in _json_values(text):
        call = value["function"] if isinstance(value.get("function"), dict) else value
        name = call.get("name", call.get("tool_name"))
        if isinstance(name, str) and (keys := call.keys() & {"arguments", "args", "parameters"}):
            calls.append((name, _value(call[min(keys)])))
    return calls


def _name_then_json(text: str) -> list[Call]:
    """[TOOL_CALLS]f[ARGS]{...}, to=functions.f ... {...} and the like"""
    named = [(NAME_THEN_JSON.search(text[max(0, at - 200) : at]), value) for at, value in _json_values(text)]
    return [(found[1], value) for found, value in named if found]


def _tagged(call: str, argument: str) -> Notation:
    def read(text: str) -> list[Call]:
        return [
            (name, {key: _value(value.strip()) for key, value in re.findall(argument, body, re.DOTALL)})
            for name, body in re.findall(call, text, re.DOTALL)
        ]

    return read


def _as_python(text: str) -> list[Call]:
    """[f(a=1), g()], or a call on each line between tags"""
    text = re.sub(
        "(?s)<function_calls>(.*)</function_calls>", lambda f: "[" + f[1].strip().replace("\n", ",") + "]", text
    )
    with suppress(ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError):
        listed: Any = ast.parse(re.search(rf"\[{NAME}\(.*\)\]", text, re.DOTALL)[0], mode="eval").body  # type: ignore[index]
        return [
            (ast.unparse(call.func), {keyword.arg: _value(ast.unparse(keyword.value)) for keyword in call.keywords})
            for call in listed.elts
        ]
    return []


def _as_gemma(text: str) -> list[Call]:
    """call:f{a:<|"|>text<|"|>}, which is JSON with other quotes and bare keys."""
    parts = re.split(r'<\|"\|>|<escape>', text)
    plain = [
        json.dumps(p) if at % 2 else re.sub(r"(?<=[{,])([^{}\[\],:]+):", r'"\1":', p) for at, p in enumerate(parts)
    ]
    text = "".join(plain)
    named = [(re.search(rf"call:({NAME})$", text[max(0, at - 200) : at]), value) for at, value in _json_values(text)]
    return [(found[1], value) for found, value in named if found]


NOTATIONS: list[Notation] = [
    _tagged(rf"<function=({NAME})>(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),
    _tagged(
        rf'(?:invoke|function) name="({NAME})">(.*?)</[^<>]*(?:invoke|function)>',
        r'param(?:eter)? name="([^"]+)"[^>]*>(.*?)</[^<>]*param(?:eter)?>',
    ),
    _tagged(rf"<tool_call>({NAME})(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    _as_gemma,
    _name_then_json,
    _as_objects,
    _as_python,
]


def calls_in(text: str) -> list[Call]:
    """In whichever notation finds some."""
    return next((calls for read in NOTATIONS if (calls := read(text))), [])


def notation_of(reference: str, calls: list[Call]) -> Notation | None:
    """The one that reads the reference's calls back, with all of their arguments."""

    def outline(calls: list[Call]) -> list[Any]:
        return [(name, sorted(arguments) if isinstance(arguments, dict) else None) for name, arguments in calls]

    return next((read for read in NOTATIONS if outline(read(reference)) == outline(calls)), None)


def by_calls(answer: str, reference: str, calls: list[Call]) -> Scores:
    """The order of calls and of arguments doesn't count, nor does text beside them."""
    if not calls:
        return {"no_call_acc": not calls_in(answer)}
    read = notation_of(reference, calls)
    if not read:
        return {"acc": answer == reference}
    got, wanted = ([(name, frozenset(leaves(given))) for name, given in read(text)] for text in (answer, reference))
    return {
        "acc": Counter(got) == Counter(wanted),
        "name_acc": sorted(name for name, _ in got) == sorted(name for name, _ in wanted),
    }
