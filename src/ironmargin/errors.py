"""The errors and warnings that users see. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Something the caller gave cannot be used: an option, a name, a file, a shape or a label."""


class DivergenceError(RuntimeError):
    """Training met a non-finite loss or weight. The last good checkpoint is kept."""


class IronmarginWarning(UserWarning):
    """A result may mislead."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not in a table, with the nearest one suggested."""
    names = list(choices)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def check_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among the choices."""
    names = list(choices)
    if name not in names:
        raise unknown_name(kind, name, names)


def first_line(error: BaseException) -> str:
    """What another library's exception says, in one line."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}, which is not installed. "
            f'Run `pip install ".[{extra}]"` in your copy of ironmargin.'
        ) from error
