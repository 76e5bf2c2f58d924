"""`ironmargin report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ironmargin.runtime.console import printable

Source = Annotated[
    Path, Argument(metavar="PATH", help="The folder of a run, evaluation, audit or comparison.", show_default=False)
]
Out = Annotated[Path | None, Option(metavar="FILE.html", help="The page to write. The default is PATH/report.html.")]


def report(path: Source, out: Out = None) -> None:
    """Write a page that shows a run, an evaluation, an audit or a comparison."""
    from ironmargin.workflows.report import write_report

    print(f"The report is {printable(write_report(path, out))}")
