"""`ironmargin train`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ironmargin.cli import options
from ironmargin.errors import InputError
from ironmargin.formatting import duration
from ironmargin.runtime import user_code
from ironmargin.runtime.console import printable
from ironmargin.storage.yaml_files import dump_yaml
from ironmargin.text_tables import one_line

if TYPE_CHECKING:
    from ironmargin.preparing.dry_run import Estimate

Objective = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="pgd-at, trades, adv-comp-sum or another name; or file.py:Class. The default suits the data.",
    ),
]
Callback = Annotated[
    list[str] | None,
    Option(metavar="FILE.py:NAME", help="A function f(epoch) or f(epoch, model) to call after each epoch. Repeatable."),
]
Resume = Annotated[
    Path | None, Option(metavar="DIR", help="Continue this run. With a full command, start it if it is new.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the full configuration, and estimate time and memory. Nothing is written.")
]
NoTiming = Annotated[
    bool, Option("--no-timing", help="With --dry-run: time no step, and use no GPU. This suits a login node.")
]

# The setting behind each flag.
FLAG_KEYS = {
    "data": "data.source",
    "label": "data.label",
    "label_file": "data.label_file",
    "header": "data.header",
    "drop": "data.drop",
    "kind": "data.kinds",
    "immutable": "data.immutable",
    "encoding": "data.encoding",
    "classes": "data.classes",
    "image_size": "data.image_size",
    "model": "model.spec",
    "weights": "model.weights",
    "objective": "objective.name",
    "norm": "threat.norm",
    "eps": "threat.eps",
    "scale": "threat.scale",
    "column": "threat.columns",
    "categories": "threat.categories",
    "goal": "threat.goal",
    "plain_ball": "threat.plain",
    "threat": "threat.spec",
    "epochs": "training.epochs",
    "batch_size": "training.batch_size",
    "seed": "seed",
    "device": "device",
}


def settings_from(arguments: dict[str, Any]) -> dict[str, Any]:
    """The settings that a command's `recipe`, flags and `assignments` ask for."""
    from ironmargin.cli.early import check_paths, check_sections
    from ironmargin.config.settings import parse_assignments, read_config

    flags = {key: arguments[name] for name, key in FLAG_KEYS.items() if arguments.get(name) not in (None, [])}
    typed = flags | parse_assignments(arguments["assignments"] or ())
    settings = read_config(arguments["recipe"], typed)
    if not arguments.get("resume"):  # whose settings complete these
        check_sections(settings)
    check_paths(typed)
    return settings


def train(
    recipe: options.Recipe = None,
    data: options.Data = None,
    model: options.Model = None,
    objective: Objective = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    scale: options.Scale = None,
    threat: options.Threat = None,
    column: options.Column = None,
    categories: options.Categories = None,
    goal: options.Goal = None,
    plain_ball: options.PlainBall = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    weights: options.Weights = None,
    image_size: options.ImageSize = None,
    label: options.Label = None,
    label_file: options.LabelFile = None,
    header: options.Header = None,
    drop: options.Drop = None,
    kind: options.Kind = None,
    immutable: options.Immutable = None,
    encoding: options.Encoding = None,
    classes: options.Classes = None,
    assignments: options.Set = None,
    callback: Callback = None,
    device: options.Device = None,
    out: options.Out = None,
    resume: Resume = None,
    dry_run: DryRun = False,
    no_timing: NoTiming = False,
    as_json: options.Json = False,
) -> None:
    """Train a robust classifier, and measure it on the test set."""
    settings = settings_from(locals())
    if objective and not user_code.names_code(objective):
        objective = None  # a name is among the settings, where --set may have changed it
    if resume and out and resume.resolve() != out.resolve():
        raise InputError("A run continues in its own folder. Give --resume or --out, not both.")
    if no_timing and not dry_run:
        raise InputError("--no-timing belongs to a dry run. Add --dry-run, or leave it out to train.")
    if not resume:
        from ironmargin.cli.early import check_radius
        from ironmargin.config.settings import parse_config

        check_radius(settings)
        parse_config(settings)  # a mistake need not wait for the rest of the package to load
    if dry_run:
        from ironmargin.preparing.dry_run import dry_run as estimate

        _print_dry_run(estimate(settings, resume, objective, threat or (), timing=not no_timing), as_json)
        return

    from ironmargin.cli.evaluate import print_evaluation
    from ironmargin.cli.next_steps import after_evaluation
    from ironmargin.cli.rows import print_paragraphs
    from ironmargin.workflows.train import train

    callbacks = [user_code.load(spec, "callback") for spec in callback or ()]
    run = train(
        settings, out=resume or out, resume=resume is not None, callbacks=callbacks, objective=objective, threat=threat
    )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(run.evaluation.to_dict() if run.evaluation else {}))
        return
    if run.evaluation:
        print_evaluation(run.evaluation)
    print(printable(f"The run is in {run.path}. Open {run.path / 'report.html'} to see it."))
    if run.evaluation:
        print_paragraphs(after_evaluation(run.evaluation, [str(run.path)]).lines())


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def _time(estimate: "Estimate") -> list[str]:
    if estimate.seconds is None:
        return [f"Time    not measured. The run has {estimate.steps:,} steps."]
    return [
        f"Time    about {duration(estimate.seconds)} for {estimate.steps:,} steps in one process, from a step on "
        f"{estimate.timed_examples} examples that took {estimate.timed_seconds:.3g} s.",
        "        Scoring the held-out examples and the final evaluation come on top.",
    ]


def _print_dry_run(estimate: "Estimate", as_json: bool) -> None:
    """The estimate is printed as comments, so that the whole output is a configuration."""
    if as_json:
        print(json.dumps(asdict(estimate)))
        return
    state, activations = estimate.state_bytes, estimate.activation_bytes
    lines = [
        *estimate.notes,
        f"Device  {estimate.hardware}",
        f"Model   {estimate.config['model']['spec']}, {estimate.parameters:,} parameters",
        *_time(estimate),
        f"Memory  about {_size(state + activations)}: {_size(state)} for the weights and the optimiser, and "
        f"{_size(activations)} for {estimate.micro_batch_size:,} examples in a pass.",
        "        The data and PyTorch itself come on top. training.micro_batch_size sets the size of a pass.",
    ]
    print(dump_yaml({key: value for key, value in estimate.config.items() if key != "about"}))
    print("\n".join(f"# {one_line(line)}" for line in lines))
