"""`ironmargin report`. It has no workflow, since audits and comparisons lie above those and draw their own pages."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ironmargin.errors import InputError
from ironmargin.runtime.console import printable

Source = Annotated[
    Path,
    Argument(metavar="PATH", help="The folder of a run, evaluation, profile, audit or comparison.", show_default=False),
]
Out = Annotated[Path | None, Option(metavar="FILE.html", help="The page to write. The default is PATH/report.html.")]


def report(path: Source, out: Out = None) -> None:
    """Write a page that shows a run, an evaluation, an audit or a comparison."""
    if not path.exists():  # which need not wait for torch
        raise _nothing_to_report(path, "does not exist")
    print(f"The report is {printable(_write(path, out and _page_named(out)))}")


def _page_named(out: Path) -> Path:
    if out.suffix.lower() in (".html", ".htm"):
        return out
    if out.is_file():
        raise InputError(f"{out} exists, and is not a page. Give --out a folder, or a name that ends in .html.")
    if out.suffix[1:].isalpha() and not out.is_dir():
        raise InputError(f"A report is a web page, not a {out.suffix} file. Give --out a name that ends in .html.")
    return out / "report.html"


def _write(path: Path, out: Path | None) -> Path:
    """Give the page's path: `out`, or report.html beside what it shows. A comparison also gets its tables there."""
    from ironmargin.auditing import Audit
    from ironmargin.auditing.page import audit_page
    from ironmargin.comparison.page import comparison_page, may_write_into, write_comparison
    from ironmargin.comparison.record import StudyResults
    from ironmargin.evaluation import Evaluation
    from ironmargin.evaluation.profile_record import Profile
    from ironmargin.reporting.profile_page import profile_page
    from ironmargin.reporting.run_page import evaluation_page, run_page
    from ironmargin.storage.directory import RunDirectory
    from ironmargin.storage.files import read_json, write_text
    from ironmargin.storage.migrations import FORMATS, kind_of
    from ironmargin.storage.ownership import PAGE, check_replaceable

    names = [FORMATS[kind].file for kind in ("run", "comparison", "evaluation", "audit", "profile")]
    if path.name == FORMATS["evaluation"].file and RunDirectory.holds_run(path.parent):
        path = path.parent
    file = _record_in(path, names)
    folder, is_usual_name = file.parent, file.name in names
    match kind_of(read_json(file)):
        case "run":
            page = run_page(RunDirectory.open(folder))
        case "audit":
            page = audit_page(Audit.load(file), folder)
        case "profile":
            page = profile_page(Profile.load(file), folder)
        case "comparison" if out is None and is_usual_name and may_write_into(folder):
            return write_comparison(StudyResults.load(file), folder)
        case "comparison":
            page = comparison_page(StudyResults.load(file))
        case _:
            page = evaluation_page(Evaluation.load(file), folder if is_usual_name else None)
    out = out or (folder / "report.html" if is_usual_name else file.with_suffix(".html"))
    check_replaceable(out, PAGE)
    write_text(out, page)
    return out


def _record_in(path: Path, names: list[str]) -> Path:
    for file in (*(path / name for name in names), path):
        if file.suffix.lower() == ".json" and file.is_file():
            return file
    raise _nothing_to_report(path, "holds nothing to report")


def _nothing_to_report(path: Path, problem: str) -> InputError:
    return InputError(
        f"{path} {problem}. Give a folder that train, evaluate, audit or compare wrote. "
        "For a checkpoint, run `ironmargin evaluate` with --out first."
    )
