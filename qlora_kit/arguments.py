"""The arguments of the verbs. One name means one thing in all of them, so each is checked in one place."""

import difflib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Integral, Real
from typing import Any, get_args

from qlora_kit.config import METRIC, Column, ComputeDtype, Config, QuantizationType
from qlora_kit.errors import UserError

FORMATS = ("merged", "adapter", "fp8", "int4", "nvfp4", "gguf")
ONTO = ("dequantized", "original")
LOADING = ("quantization", "dtype", "base", "trust_remote_code")  # what `**loading` stands for

Rule = tuple[str, Callable[[Any], bool]]  # what is expected, and whether a value is that


def _one_of(choices: tuple[str, ...]) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices


def _at_least(least: int, kind: type = Integral) -> Rule:
    expected = f"{'a whole' if kind is Integral else 'a'} number, at least {least}"
    return expected, lambda value: isinstance(value, kind) and not isinstance(value, bool) and value >= least  # type: ignore[operator]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


def _is_loaded(value: Any) -> bool:
    return type(value).__name__ == "LoadedModel"  # importing its class would import torch


def _are_words(value: Any) -> bool:
    return _is_path(value) or (isinstance(value, list | tuple) and all(map(_is_path, value)))


def _are_models(value: Any) -> bool:
    models = value if isinstance(value, list | tuple) and value else [value]
    return all(_is_path(model) or _is_loaded(model) for model in models)


def _are_rows(value: Any) -> bool:
    is_table = hasattr(value, "columns") or hasattr(value, "column_names")
    return _is_path(value) or is_table or isinstance(value, list | tuple)


_PATH: Rule = "a path", _is_path
_TEXT: Rule = "text", lambda value: isinstance(value, str)
_FLAG: Rule = "True or False", lambda value: value in (True, False)
_MODEL: Rule = "a run, a folder, a hub id or a loaded model", lambda value: _is_path(value) or _is_loaded(value)
RULES: dict[str, Rule] = {  # by name; or for a verb that takes more than the others, by both
    **dict.fromkeys(("folder", "data", "destination", "out"), _PATH),
    **dict.fromkeys(("model", "first", "second", "run", "base"), _MODEL),
    **dict.fromkeys(("encoding", "system", "gguf_type"), _TEXT),
    **dict.fromkeys(("restart", "fp8_kernels", "with_base", "stream", "check", "trust_remote_code"), _FLAG),
    **dict.fromkeys(("tasks", "ignore"), ("a list of names", _are_words)),
    **dict.fromkeys(("limit", "processes", "max_new_tokens"), _at_least(1)),
    "config": ("a YAML file's path, or a dict", lambda value: _is_path(value) or isinstance(value, Mapping | Config)),
    "overrides": ('words such as "train.max_steps=10"', lambda words: all(isinstance(word, str) for word in words)),
    "columns": (
        f"a dict whose keys are among {', '.join(get_args(Column))}",
        lambda value: isinstance(value, Mapping) and value.keys() <= set(get_args(Column)),
    ),
    "prompt": ("text, or a list of messages", lambda value: isinstance(value, str | list)),
    "tools": ("a list of function schemas, or a JSON file", lambda value: _is_path(value) or isinstance(value, list)),
    "metric": (
        "exact, json, number, tool, FILE.py:FUNCTION or a function",
        lambda value: callable(value) or (isinstance(value, str) and bool(re.fullmatch(METRIC, value))),
    ),
    **dict.fromkeys(("shots", "seed"), _at_least(0)),
    "eval model": ("a model, or a list of them", _are_models),
    "predict data": ("a path, a list or a DataFrame", _are_rows),
    "temperature": _at_least(0, Real),
    "device": _one_of(("cpu", "cuda")),
    "format": _one_of(FORMATS),
    "onto": _one_of(ONTO),
    "quantization": _one_of(get_args(QuantizationType)),
    "dtype": _one_of(get_args(ComputeDtype)),
}


def checked[**P, T](verb: Callable[P, T]) -> Callable[P, T]:
    """A wrong argument raises UserError, before any work is done."""
    signature = inspect.signature(verb)
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    if defaults.pop("loading", None):
        defaults = dict.fromkeys(LOADING) | defaults

    @wraps(verb)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if unknown := [name for name in options if name not in defaults]:
            nearest = difflib.get_close_matches(unknown[0], defaults, n=1)
            advice = f"Did you mean '{nearest[0]}'?" if nearest else f"It takes: {', '.join(defaults)}."
            raise UserError(f"{verb.__name__} has no argument '{unknown[0]}'. {advice}")
        try:
            given = signature.bind(*arguments, **options).arguments
        except TypeError as error:
            raise UserError(f"{verb.__name__}: {error}.") from None
        loading = given.pop("loading", {})
        for name, value in (given | loading).items():
            expected, is_right = RULES.get(f"{verb.__name__} {name}", RULES[name])
            if not (is_right(value) or (value is None and defaults[name] is None)):
                raise UserError(f"{name} must be {expected}; got {value!r:.80}.")
        return verb(*arguments, **options)

    return call
