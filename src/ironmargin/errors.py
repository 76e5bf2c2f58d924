"""The errors and warnings that users see. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Something the caller gave cannot be used: an option, a name, a file, a shape or a label.

    The message names the cause and the cure. A command prints it and exits with status 2.

    Example:
        >>> im.Linf(-1)
        Traceback (most recent call last):
        ironmargin.errors.InputError: eps must be at least 0, not -1.
    """


class DivergenceError(RuntimeError):
    """Training met a non-finite loss or weight. The last good checkpoint is kept.

    A lower `training.lr` is the usual cure. A command prints the message and exits with status 1.

    Example:
        >>> try:
        ...     im.train({"data": "digits", "model": "mlp", "training.lr": 1e30}, progress=False)
        ... except im.DivergenceError:
        ...     print("diverged")
        diverged
    """


class IronmarginWarning(UserWarning):
    """A result may mislead. Python's `warnings` filters can silence these warnings, or turn them into errors.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=im.IronmarginWarning):
        ...     im.TRADES(im.Linf(8 / 255), attack_step_size=2 / 255)
        Traceback (most recent call last):
        ironmargin.errors.IronmarginWarning: The attack's steps add up to 0.078 of the radius, ...
    """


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
