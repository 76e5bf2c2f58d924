"""Messages and progress bars. They go to stderr, and users' text is never read as markup or as a terminal's codes."""

import codecs
import io
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LOG_LINES = 60

# Control codes, Unicode's line breaks, the marks that reverse text, and the bytes of a file name that are not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SPELLINGS = {
    **{"ℓ": "l", "∞": "inf", "₁": "1", "₂": "2", "≤": "<=", "≥": ">=", "→": "->", "−": "-", "×": "x", "±": "+/-"},
    **{"…": "...", "·": "*", "━": "=", "β": "beta", "δ": "delta", "ε": "eps", "λ": "lambda", "ν": "nu", "ρ": "rho"},
    **{"τ": "tau", "Γ": "Gamma", "Φ": "Phi", "Ψ": "Psi"},
}


def printable(name: object) -> str:
    """A user's text on one line, with line breaks, tabs and a terminal's codes written out as in Python: \\n, \\x1b."""
    return _UNPRINTABLE.sub(lambda match: _escaped(match[0]), str(name))


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_SPELLINGS.get(c) or _escaped(c) for c in error.object[error.start : error.end]), error.end


def print_in_any_encoding() -> None:
    """Spell out what the output's encoding lacks. Windows gives redirected output one without ℓ, ∞ or τ."""
    codecs.register_error("ironmargin", _spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="ironmargin")


def show(text: str = "") -> None:
    """Print a command's result, to stdout. Only its line breaks are kept, so pass names through `printable`."""
    print(_printable_lines(text))


def say(text: str) -> None:
    """Tell the user what is happening."""
    _console.print(_printable_lines(text))


def warn(text: str) -> None:
    """Tell the user that something may be wrong."""
    _console.print(f"Warning: {_printable_lines(text)}", style="yellow")


class Bar:
    """Progress with the time remaining: a bar on a terminal, and a line a minute in a log."""

    def __init__(self, display: Progress, description: str, total: float | None, completed: int, log: bool) -> None:
        self._display, self._log = display, log
        self._task = display.add_task(printable(description), total=total, completed=completed)
        self._logged_at = time.monotonic()

    def advance(self, amount: float = 1) -> None:
        self._display.advance(self._task, amount)
        if self._log and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = time.monotonic()
            task = self._display.tasks[0]
            left = "" if task.time_remaining is None else f", {timedelta(seconds=round(task.time_remaining))} left"
            say(f"{task.description}: {task.percentage:.0f}%{left}")

    def describe(self, text: str) -> None:
        self._display.update(self._task, description=printable(text))


@contextmanager
def progress(description: str, total: float | None, enabled: bool = True, *, completed: int = 0) -> Iterator[Bar]:
    """Show progress towards `total` while the block runs."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=_console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
        redirect_stdout=False,
        disable=not (enabled and _console.is_terminal),
    )
    bar = Bar(display, description, total, completed, log=enabled and not _console.is_terminal)
    if display.disable:
        yield bar
        return
    with display:
        yield bar
