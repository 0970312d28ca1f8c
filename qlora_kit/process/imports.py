"""Packages that are hidden from a library while it is imported, whoever starts that import."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from types import ModuleType

from packaging.version import Version

MODEL_CODE = re.compile(r"transformers\.models\.\w+\.modeling_\w+")


def package_to_hide_from(module: str) -> str | None:
    # On CPUs with AVX512-BF16, it would fetch a kernel from the hub and run its code. We never call that kernel.
    if module == "bitsandbytes":
        return "kernels"
    # A delta net would call fla's GPU kernels even for tensors on the CPU, where every export is checked.
    if MODEL_CODE.fullmatch(module) and Version(version("transformers")) < Version("5.26"):
        return "fla"
    return None


class HidingFinder:
    """For `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = package_to_hide_from(name)
        if not package:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = _hidden(package)(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """These may nest, as when one model's code imports another's."""
    was_listed, listed = package in sys.modules, sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if was_listed:
            sys.modules[package] = listed  # type: ignore[assignment]
