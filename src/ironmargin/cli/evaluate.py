"""`ironmargin evaluate`."""

import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import Annotated

from rich.console import Console
from rich.text import Text
from typer import Option

from ironmargin.cli import options
from ironmargin.cli.subject import SubjectOptions, takes_subject
from ironmargin.runs.results import EvaluationRecord
from ironmargin.runtime.console import printable, show
from ironmargin.settings import format_radius

_BAR_WIDTH = 24
_LABEL_WIDTH = 11


@takes_subject
def evaluate(
    subject: SubjectOptions,
    protocol: Annotated[
        str | None, Option(metavar="NAME", help="fast (the default), autoattack, pgd40, reference or none.")
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:FUNCTION", help="An attack of your own, run after the protocol's. Repeatable."),
    ] = None,
    surrogate: Annotated[
        str | None, Option(metavar="MODEL", help="Search with this model's gradients. The verdicts stay the first's.")
    ] = None,
    radii: Annotated[
        str | None, Option(metavar="R,R,…", help="More radii to measure at, or auto for a quick curve on a sample.")
    ] = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Measure the robust accuracy of a run, or of anyone's model."""
    from ironmargin.workflows.evaluate_saved import evaluate_saved

    settings = subject.settings({"evaluation.protocol": protocol, "evaluation.radii": radii})
    outcome = evaluate_saved(
        subject.target, settings, attacks=attack or (), surrogate=surrogate, out=out, arguments=subject.arguments()
    )
    if outcome is None:
        return
    result, folder = outcome
    if as_json:
        print(json.dumps(result))
        return
    print_evaluation(result)
    if folder:
        show(f"The verdicts and adversarial inputs are in {printable(folder)}")


def print_evaluation(result: EvaluationRecord) -> None:
    """Show an evaluation on stdout: what was measured, the figures, and the reasons to doubt them."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print()
    for paragraph in (_doubt(result), _setting(result), _figures(result), _curve(result), _warnings(result)):
        if lines := list(paragraph):
            console.print(Text("\n").join(lines), end="\n\n")


def _row(label: str, *parts: str | tuple[str, str]) -> Text:
    printed = [printable(part) if isinstance(part, str) else part for part in parts]  # they may hold users' names
    return Text.assemble((f"{label:<{_LABEL_WIDTH}}", "dim"), *printed)


def _sentence(label: str, style: str, text: str) -> Text:
    width = max(min(shutil.get_terminal_size((100, 0)).columns, 100) - _LABEL_WIDTH, 20)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return Text.assemble((f"{label:<{_LABEL_WIDTH}}", style), f"\n{' ' * _LABEL_WIDTH}".join(lines))


def _doubt(result: EvaluationRecord) -> Iterator[Text]:
    if result.next_step:
        yield _sentence("Doubtful", "bold red", "The robust accuracy may be far too high. The warnings below say why.")
        yield _sentence("Next", "bold red", result.next_step)


def _bar(share: float) -> tuple[str, str]:
    filled = round(share * _BAR_WIDTH)
    return "━" * filled + "·" * (_BAR_WIDTH - filled), "cyan"


def _setting(result: EvaluationRecord) -> Iterator[Text]:
    data, count = result["data"], f"{result['examples']:,}"
    chosen = {"all": count, "first": f"the first {count} of {data['size']:,}"}
    taken = chosen.get(data["selection"], f"a sample of {count} of {data['size']:,}")
    form = "×".join(map(str, data["input_shape"]))
    if data["kind"] == "image":
        form += " in [0, 1], " + ("resized" if data["preprocessing"]["resize"] else "not resized")
    elif data["kind"] == "table":
        form += " columns"
    is_scaled = "code" not in result["threat"] and result["threat"]["scale"] is not None
    unit = ", in standard deviations of each column" if data["kind"] == "table" and is_scaled else ""
    if immutable := data["preprocessing"].get("immutable"):
        unit += f"; immutable: {', '.join(immutable)}"
    yield _row("Examples", f"{taken} {data['split']} examples of {data['name']} ({form})")
    yield _row("Threat", result["threat_name"] + unit)
    yield _row("Protocol", f"{result['protocol']}, seed {result['seed']}, {_duration(result['seconds'])}")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _figures(result: EvaluationRecord) -> Iterator[Text]:
    clean, robust, (low, high) = result["clean_accuracy"], result["robust_accuracy"], result["robust_interval"]
    yield _row("Clean", f"{clean:7.2%}  ", _bar(clean))
    remark = "may be far too high" if result.may_be_too_high else f"95% interval {low:.1%} to {high:.1%}"
    yield _row("Robust", (f"{robust:7.2%}  ", "bold"), _bar(robust), f"  {remark}")
    balanced, baseline, classes = result["balanced_robust_accuracy"], result["majority_baseline"], result["classes"]
    if result.is_imbalanced:
        yield _row("Balanced", f"{balanced:7.2%}  ", _bar(balanced), "  robust, with each class counted equally")
        yield _row("Baseline", f"{baseline:7.2%}  ", _bar(baseline), "  always answering the largest class")
    if len(classes) > 1 and robust:
        worst = min(classes, key=lambda entry: entry["robust_accuracy"])
        share = worst["robust_accuracy"]
        yield _row("Weakest", f"{share:7.2%}  ", _bar(share), f"  robust on the class {worst['name']}")
    if start := result.get("before"):
        share, weights = start["robust_accuracy"], "a new head" if start["new_head"] else "the starting weights"
        yield _row(
            "Before",
            f"{share:7.2%}  ",
            _bar(share),
            f"  robust with {weights}, and {start['clean_accuracy']:.2%} clean",
        )
    steps = [f"{stage['survivors']:,} after {stage['name']}" for stage in result["stages"]]
    yield _row("Standing", " → ".join([f"{round(clean * result['examples']):,} correct", *steps]))


def _curve(result: EvaluationRecord) -> Iterator[Text]:
    if curve := result["curve"]:
        yield _row("Radius", f"robust accuracy on {curve['examples']:,} examples, by {curve['protocol']}")
        for point in curve["points"]:
            share = point["robust_accuracy"]
            yield Text.assemble(f"{format_radius(point['eps']):<{_LABEL_WIDTH}}{share:7.2%}  ", _bar(share))


def _warnings(result: EvaluationRecord) -> Iterator[Text]:
    yield from (_sentence("Note", "dim", note) for note in result.notes)
    yield from (_sentence("Warning", "bold yellow", warning) for warning in result.warnings)
