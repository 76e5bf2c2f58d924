"""Exports that are imported on first use, so that `--help`, the theory and a mistyped key do not wait for torch."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(package: str, exports: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `exports` gives each module's names, with spaces between them."""

    def find(name: str) -> Any:
        for module, names in exports.items():
            if name in names.split():
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
