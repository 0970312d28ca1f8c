"""An answer against its reference: as text, as JSON, or by its final number."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

Scores = dict[str, float]

FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
NUMBER = re.compile(rf"((?<![\w)])[-\u2212])?[$€£]?({DIGITS})(?:/([1-9]\d{{0,100}}))?")
LATEX_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
FINAL_MARK = re.compile(r"(?m)^####|\\boxed\{|(?i:\banswer(?: is\b|:))")


def without_reasoning(text: str) -> str:
    return re.split(r"</think>|<channel\|>|<\|channel\|>final<\|message\|>", text)[-1].strip()


def exact(answer: str, reference: str) -> Scores:
    return {"acc": answer == reference}


# JSON


def parsed_json(text: str) -> dict[str, Any] | list[Any] | None:
    """An object or a list that is the whole text, or all of one code block."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    fenced = FENCED.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=Decimal, parse_constant=refuse)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each with its path. 1.0 is 1, but true is not, and nor is "1"."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, (repr(value),) if isinstance(value, bool | dict | list) else value


def as_json(answer: str, reference: str) -> Scores:
    """The order of keys never counts. That of a list counts for `acc`, and not for `field_f1`."""
    got, wanted = parsed_json(answer), parsed_json(reference)
    if got is None or wanted is None:
        return {"acc": answer == reference, "valid": got is not None, "field_f1": float(answer == reference)}
    one, other = (
        Counter((tuple(key for key in path if isinstance(key, str)), leaf) for path, leaf in leaves(value))
        for value in (got, wanted)
    )
    f1 = 2 * (one & other).total() / (one.total() + other.total())
    return {"acc": dict(leaves(got)) == dict(leaves(wanted)), "valid": True, "field_f1": f1}


# Numbers


def final_number(text: str) -> Fraction | None:
    """The first after the last `####`, `\\boxed{` or `answer is`; or else the last of all."""
    *before, ending = FINAL_MARK.split(text := LATEX_FRACTION.sub(r"\1/\2", text))
    found = (before and NUMBER.findall(ending)[:1]) or NUMBER.findall(text)[-1:]
    if not found:
        return None
    minus, digits, divisor = found[0]
    return Fraction(digits.replace(",", "")) / int(divisor or 1) * (-1 if minus else 1)


def is_numeric(text: str) -> bool:
    """Whether it is a number, or marks one as its result. One with a leading zero is a code."""
    *before, ending = FINAL_MARK.split(LATEX_FRACTION.sub(r"\1/\2", text))
    ending = ending.strip(" \n$}.*") if before else ending
    return bool(NUMBER.fullmatch(ending)) and not re.match(r"0\d", ending)


def by_number(answer: str, reference: str) -> Scores:
    wanted = final_number(reference)
    return {"acc": answer == reference if wanted is None else final_number(answer) == wanted}
