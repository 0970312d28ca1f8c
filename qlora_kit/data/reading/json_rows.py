"""Rows from JSON Lines, or from JSON values of any size. Content tells them apart, since `.json` is used for both."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import chain
from typing import IO, Any

import ijson

from qlora_kit.data.reading.lines import MAX_ROW, Rows, lines, pieces, too_long
from qlora_kit.data.rows.messages import is_message
from qlora_kit.data.rows.values import MAX_NESTING, TypedNumber
from qlora_kit.errors import UserError

PIECE = 2**16  # characters
WRAPPER_KEY = "data"
# An escape in a JSON string. The group is half of a surrogate pair, for which ijson would silently put a `?`.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)

IsRow = Callable[[Iterable[str]], bool]  # whether these keys are a row's


def read_json(file: IO[str], is_row: IsRow) -> Rows:
    start, text = [], pieces(file, 16 * PIECE)
    for piece in text:
        start.append(piece)
        if piece.strip():
            break
    if start and _is_one_row(start[-1], is_row):
        for number, line in enumerate(chain(start, lines(file, len(start) + 1)), 1):
            if line.strip():
                yield number, _decode(line, number)
    elif start and start[-1].strip():
        yield from _Stream(chain(start, pieces(file, PIECE)), is_row).rows()


def _is_one_row(line: str, is_row: IsRow) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    return not (isinstance(value, dict) and isinstance(value.get(WRAPPER_KEY), list)) or is_row(value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key '{max(value, key=names.count)}' is repeated")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedNumber)


def _decode(text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"line {line}: not valid JSON: {error.msg}, column {error.colno}.") from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(line, error) from None


def _unreadable(line: int, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"line {line}: its nesting is over the limit of {MAX_NESTING} levels.")
    return UserError(f"line {line}: {error}.")


class _Stream:
    """Values one after another. An array holds rows, as does `data` in an object that is no row itself."""

    def __init__(self, text: Iterator[str], is_row: IsRow):
        self.text, self.is_row = text, is_row
        self.line, self.lines_ended, self.size_of_row = 1, 0, 0
        self.unchecked = ""
        self.events = ijson.basic_parse(self, multiple_values=True)

    def read(self, size: int) -> bytes:
        """For ijson. It gets a line at a time, so that we know where it is."""
        piece = next(filter(None, self.text), "") if size else ""
        self.line, self.size_of_row = self.lines_ended + 1 if piece else self.line, self.size_of_row + len(piece)
        self.lines_ended += piece.endswith("\n")
        if self.size_of_row > MAX_ROW:
            raise too_long(self.line)
        self._check_escapes(piece)
        return piece.encode()

    def _check_escapes(self, piece: str) -> None:
        """A piece of a long line may end inside one, so what follows its last quote waits for the next."""
        text, _, self.unchecked = (self.unchecked + piece).rpartition("\n" if piece.endswith("\n") else '"')
        if "\\ud" in text.lower() and (halves := [half for half in _ESCAPE.findall(text) if half]):
            raise ValueError(f"\\{halves[0]} is half of a character, as when a text is cut inside an emoji")

    def rows(self) -> Rows:
        try:
            for event, value in self.events:
                if event == "start_map":
                    rows = self._rows_of_object()
                else:
                    rows = self._rows_of_array() if event == "start_array" else iter([value])
                for row in rows:
                    yield None, row
                    self.size_of_row = 0
        except ijson.JSONError as error:
            reason = str(error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error)
            raise UserError(f"line {self.line}: not valid JSON: {' '.join(reason.split())[:200]}") from None
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise _unreadable(self.line, error) from None

    def _rows_of_array(self) -> Iterator[Any]:
        items = self._items()
        for item in items:
            yield [item, *items] if is_message(item) else item  # a list of messages is one row

    def _rows_of_object(self) -> Iterator[Any]:
        """What stands before a wrapper's rows holds for them all."""
        pairs: list[tuple[str, Any]] = []
        is_wrapper = False
        for key in self._keys():
            event, value = next(self.events)
            if key == WRAPPER_KEY and event == "start_array" and not self.is_row([*dict(pairs), key]):
                is_wrapper, common = True, _object(pairs)
                yield from (common | row if isinstance(row, dict) else row for row in self._rows_of_array())
                continue
            pairs.append((key, self._value(event, value)))
            if is_wrapper and isinstance(pairs[-1][1], str | list | dict) and " " in str(pairs[-1][1]):
                raise ValueError(f"'{key}' comes after the rows, where it would not be read. Move it before them")
        if not is_wrapper:
            yield _object(pairs)

    def _keys(self) -> Iterator[str]:
        return (key for _, key in iter(lambda: next(self.events), ("end_map", None)))

    def _items(self) -> Iterator[Any]:
        return (self._value(*event) for event in iter(lambda: next(self.events), ("end_array", None)))

    def _value(self, event: str, value: Any) -> Any:
        if event == "start_map":
            return _object([(key, self._value(*next(self.events))) for key in self._keys()])
        if event == "start_array":
            return list(self._items())
        if isinstance(value, Decimal):  # which keeps the digits as they were typed
            is_short = -20 < value.adjusted() < 20 and value.as_tuple().exponent <= 0  # type: ignore[operator]
            return TypedNumber(f"{value:f}" if is_short else f"{value:e}".replace("+", ""))
        return value
