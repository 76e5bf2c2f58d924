"""`ironmargin train`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ironmargin.cli import options
from ironmargin.errors import InputError

Objective = Annotated[
    str | None,
    Option(metavar="NAME", help="adv-comp-sum (the default), psal, trades, pgd-at, mart, score or standard."),
]
Resume = Annotated[
    Path | None, Option(metavar="DIR", help="Continue this run. With a full command, start it if it is new.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the full configuration, and estimate time and memory. Nothing is written.")
]

# The setting behind each flag.
FLAG_KEYS = {
    "data": "data.source",
    "label": "data.label",
    "drop": "data.drop",
    "immutable": "data.immutable",
    "encoding": "data.encoding",
    "classes": "data.classes",
    "image_size": "data.image_size",
    "model": "model.spec",
    "weights": "model.weights",
    "objective": "objective.name",
    "norm": "threat.norm",
    "eps": "threat.eps",
    "epochs": "training.epochs",
    "batch_size": "training.batch_size",
    "seed": "seed",
    "device": "device",
}


def settings_from(arguments: dict[str, Any]) -> dict[str, Any]:
    """The settings that a command's `recipe`, flags and `assignments` ask for."""
    from ironmargin.config.settings import parse_assignments, read_config

    flags = {key: arguments[name] for name, key in FLAG_KEYS.items() if arguments.get(name) not in (None, [])}
    return read_config(arguments["recipe"], flags | parse_assignments(arguments["assignments"] or ()))


def train(
    recipe: options.Recipe = None,
    data: options.Data = None,
    model: options.Model = None,
    objective: Objective = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    weights: options.Weights = None,
    image_size: options.ImageSize = None,
    label: options.Label = None,
    drop: options.Drop = None,
    immutable: options.Immutable = None,
    encoding: options.Encoding = None,
    classes: options.Classes = None,
    assignments: options.Set = None,
    device: options.Device = None,
    out: options.Out = None,
    resume: Resume = None,
    dry_run: DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Train a robust classifier, and measure it on the test set."""
    settings = settings_from(locals())
    if resume and out and resume.resolve() != out.resolve():
        raise InputError("A run continues in its own folder. Give --resume or --out, not both.")
    if dry_run:
        from ironmargin.cli.dry_run import print_dry_run

        print_dry_run(settings, resume, as_json)
        return

    from ironmargin.cli.evaluate import print_evaluation
    from ironmargin.workflows.train import train

    run = train(settings, out=resume or out, resume=resume is not None)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(run.evaluation or {}))
        return
    if run.evaluation:
        print_evaluation(run.evaluation)
    print(f"The run is in {run.path}. Open {run.path / 'report.html'} to see it.")
