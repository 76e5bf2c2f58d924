"""`ironmargin evaluate`."""

import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from ironmargin.cli import options
from ironmargin.settings import format_radius

_BAR_WIDTH = 24
_LABEL_WIDTH = 11

# The setting behind each option. Those of the model and the data are recorded as typed, to repeat the command.
_SETTINGS = {
    "model": "model.spec",
    "weights": "model.weights",
    "mean": "model.mean",
    "std": "model.std",
    "activation": "model.activation",
    "data": "data.source",
    "classes": "data.classes",
    "image_size": "data.image_size",
    "channels": "data.channels",
    "label": "data.label",
    "drop": "data.drop",
    "immutable": "data.immutable",
    "encoding": "data.encoding",
    "norm": "threat.norm",
    "eps": "threat.eps",
    "protocol": "evaluation.protocol",
    "radii": "evaluation.radii",
    "split": "evaluation.split",
    "limit": "evaluation.limit",
    "sample": "evaluation.sample",
    "batch_size": "evaluation.batch_size",
    "seed": "seed",
    "device": "device",
}


def evaluate(
    target: Annotated[
        str,
        Argument(
            metavar="RUN|FILE|SPEC",
            help="A run, a checkpoint in a known layout, or a model (such as file.py:function) for --weights.",
        ),
    ],
    weights: options.Weights = None,
    data: options.Data = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    protocol: Annotated[
        str | None, Option(metavar="NAME", help="fast (the default), autoattack, pgd40 or reference.")
    ] = None,
    radii: Annotated[
        str | None, Option(metavar="R,R,…", help="More radii to measure at, or auto for a quick curve on a sample.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Take the first N examples.")] = None,
    sample: Annotated[int | None, Option(metavar="N", help="Take a seeded sample of N examples.")] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="test (the default), or validation for a run's held-out examples.")
    ] = None,
    model: options.Model = None,
    mean: Annotated[str | None, Option(metavar="M,M,…", help="The mean that the checkpoint expects removed.")] = None,
    std: Annotated[str | None, Option(metavar="S,S,…", help="The deviation that it expects divided by.")] = None,
    activation: Annotated[str | None, Option(metavar="NAME", help="relu, silu or gelu, for a built-in model.")] = None,
    classes: options.Classes = None,
    image_size: options.ImageSize = None,
    channels: Annotated[int | None, Option(metavar="1|3", help="Convert images to grey or to colour.")] = None,
    label: options.Label = None,
    drop: options.Drop = None,
    immutable: options.Immutable = None,
    encoding: options.Encoding = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any data, model or threat setting, such as threat.bounds=none."),
    ] = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Measure the robust accuracy of a run, or of anyone's checkpoint."""
    given = {name: value for name, value in locals().items() if name in _SETTINGS and value not in (None, [])}

    from ironmargin.config.settings import parse_assignments
    from ironmargin.workflows.evaluate_saved import evaluate_saved

    settings = {_SETTINGS[name]: value for name, value in given.items()} | parse_assignments(assignments or [])
    typed = {name: value for name, value in given.items() if _SETTINGS[name].startswith(("model.", "data."))}
    arguments = [
        part
        for name, values in (typed | {"set": assignments or []}).items()
        for value in (values if isinstance(values, list) else [values])
        for part in (f"--{name.replace('_', '-')}", str(value))
    ]
    if (outcome := evaluate_saved(target, settings, out=out, arguments=arguments)) is None:
        return
    result, folder = outcome
    if as_json:
        print(json.dumps(result))
        return
    print_evaluation(result)
    if folder:
        print(f"The verdicts and adversarial inputs are in {folder}")


def print_evaluation(result: dict[str, Any]) -> None:
    """Show an evaluation.json object on stdout: what was measured, the figures, and the reasons to doubt them."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print()
    for paragraph in (_setting(result), _figures(result), _curve(result), _warnings(result)):
        if lines := list(paragraph):
            console.print(Text("\n").join(lines), end="\n\n")


def _row(label: str, *parts: str | tuple[str, str]) -> Text:
    return Text.assemble((f"{label:<{_LABEL_WIDTH}}", "dim"), *parts)


def _bar(share: float) -> tuple[str, str]:
    filled = round(share * _BAR_WIDTH)
    return "━" * filled + "·" * (_BAR_WIDTH - filled), "cyan"


def _setting(result: dict[str, Any]) -> Iterator[Text]:
    data, count = result["data"], f"{result['examples']:,}"
    chosen = {"all": count, "first": f"the first {count} of {data['size']:,}"}
    taken = chosen.get(data["selection"], f"a sample of {count} of {data['size']:,}")
    form = "×".join(map(str, data["input_shape"]))
    if data["kind"] == "image":
        form += " in [0, 1], " + ("resized" if data["preprocessing"]["resize"] else "not resized")
    elif data["kind"] == "table":
        form += " columns"
    unit = ", in standard deviations of each column" if data["kind"] == "table" else ""
    if immutable := data["preprocessing"].get("immutable"):
        unit += f"; immutable: {', '.join(immutable)}"
    yield _row("Examples", f"{taken} {data['split']} examples of {data['name']} ({form})")
    yield _row("Threat", result["threat_name"] + unit)
    yield _row("Protocol", f"{result['protocol']}, seed {result['seed']}, {_duration(result['seconds'])}")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _figures(result: dict[str, Any]) -> Iterator[Text]:
    clean, robust, (low, high) = result["clean_accuracy"], result["robust_accuracy"], result["robust_interval"]
    yield _row("Clean", f"{clean:7.2%}  ", _bar(clean))
    yield _row("Robust", (f"{robust:7.2%}  ", "bold"), _bar(robust), f"  95% interval {low:.1%} to {high:.1%}")
    balanced, baseline, classes = result["balanced_robust_accuracy"], result["majority_baseline"], result["classes"]
    if baseline > 1 / max(len(classes), 2) + 0.1:
        yield _row("Balanced", f"{balanced:7.2%}  ", _bar(balanced), "  robust, with each class counted equally")
        yield _row("Baseline", f"{baseline:7.2%}  ", _bar(baseline), "  always answering the largest class")
    if len(classes) > 1 and robust:
        worst = min(classes, key=lambda entry: entry["robust_accuracy"])
        share = worst["robust_accuracy"]
        yield _row("Weakest", f"{share:7.2%}  ", _bar(share), f"  robust on the class {worst['name']}")
    steps = [f"{stage['survivors']:,} after {stage['name']}" for stage in result["stages"]]
    yield _row("Standing", " → ".join([f"{round(clean * result['examples']):,} correct", *steps]))


def _curve(result: dict[str, Any]) -> Iterator[Text]:
    if curve := result["curve"]:
        yield _row("Radius", f"robust accuracy on {curve['examples']:,} examples, by {curve['protocol']}")
        for point in curve["points"]:
            share = point["robust_accuracy"]
            yield Text.assemble(f"{format_radius(point['eps']):<{_LABEL_WIDTH}}{share:7.2%}  ", _bar(share))


def _warnings(result: dict[str, Any]) -> Iterator[Text]:
    width = min(shutil.get_terminal_size((100, 0)).columns, 100)
    for label, style, sentences in (("Note", "dim", result["notes"]), ("Warning", "bold yellow", result["warnings"])):
        for sentence in sentences:
            lines = textwrap.wrap(
                sentence, max(width - _LABEL_WIDTH, 20), break_long_words=False, break_on_hyphens=False
            )
            yield Text.assemble((f"{label:<{_LABEL_WIDTH}}", style), f"\n{' ' * _LABEL_WIDTH}".join(lines))
