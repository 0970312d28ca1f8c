"""Kernels under torch.compile. Each is compiled and checked by itself, whenever it meets new kinds of argument."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qlora_kit.kernels.trial import check_close, falling_back, random_tensors

TYPICAL_ROWS = 4096  # what the compiler tunes for
TRIAL_ELEMENTS = 2**22


class Compiled:
    """A function whose tensors all have a row for each token. One compilation serves every number of rows."""

    def __init__(self, function: Callable[..., Any], fallback: Callable[..., Any] | None = None):
        self.function, self.fallback = function, fallback or function
        self.checked: set[tuple[Any, ...]] = set()
        self.has_failed = False

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments[0]) > 1 and not self.has_failed:  # to the compiler, one row is a case of its own
            with falling_back(f"the compiled {self.function.__name__}"):
                kinds = tuple((a.shape[1:], a.dtype) if isinstance(a, Tensor) else a for a in arguments)
                if kinds not in self.checked:
                    self._try_out(arguments)
                    self.checked.add(kinds)
                return self._run(arguments)
            self.has_failed = True
        return self.fallback(*arguments)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        # `data` hides whose view a tensor is, and whether it needs a gradient, either of which would make a variant.
        plain = [a.contiguous().data if isinstance(a, Tensor) else a for a in arguments]
        for argument in plain:
            if isinstance(argument, Tensor):
                torch._dynamo.mark_dynamic(argument, 0, hint_override=TYPICAL_ROWS)
        with torch.no_grad():
            return _compile(self.function)(*plain)

    def _try_out(self, arguments: tuple[Any, ...]) -> None:
        """On random numbers, since the real ones may be zeros or have overflowed."""
        first = arguments[0]
        rows = min(TYPICAL_ROWS, max(2, TRIAL_ELEMENTS // first[0].numel()))

        def made_up() -> tuple[Any, ...]:
            tensors = [a for a in arguments if isinstance(a, Tensor)]  # they come first
            numbers = random_tensors([(rows, *t.shape[1:]) for t in tensors], torch.float32, first.device)
            cast = [
                (x if t.is_floating_point() else x.abs()).to(t.dtype) for x, t in zip(numbers, tensors, strict=True)
            ]
            return *cast, *arguments[len(tensors) :]

        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):  # a process may train several models
            got, expected = self._run(made_up()), self.fallback(*made_up())
        if isinstance(expected, Tensor):
            got, expected = [got], [expected]
        check_close(got, expected, first.dtype)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)
