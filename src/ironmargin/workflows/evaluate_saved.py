"""`ironmargin evaluate`: from a run or anyone's checkpoint to a model, a split and a threat."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import nn

from ironmargin.config.settings import ThreatConfig, merged, nested
from ironmargin.data import Data, DataConfig, Split, load_data
from ironmargin.data.config import OF_ONE_FILE
from ironmargin.data.dataset import same_source
from ironmargin.data.labels import listed, tidy
from ironmargin.data.preprocessing import spell
from ironmargin.errors import InputError
from ironmargin.evaluation import EvaluationConfig
from ironmargin.evaluation.journal import Journal, digest, weights_digest
from ironmargin.models import ModelConfig, build_model, read_weights
from ironmargin.models.config import TIMM_PREFIX
from ironmargin.models.heads import probe
from ironmargin.models.matching import load_weights
from ironmargin.runs.directory import RunDirectory
from ironmargin.runtime.console import say
from ironmargin.runtime.world import World
from ironmargin.settings import Settings, validated
from ironmargin.threats import Threat, norm_order
from ironmargin.workflows.evaluate import check_protocol, evaluate_split
from ironmargin.workflows.load import OpenRun, open_run
from ironmargin.workflows.train import PYTHON_DATA


class Request(Settings):
    """The command's options, under the keys that they have in a run's configuration."""

    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    threat: ThreatConfig = ThreatConfig()
    evaluation: EvaluationConfig = EvaluationConfig(radii=())
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"


@dataclass(frozen=True)
class _Subject:
    model: nn.Module
    about_model: dict[str, Any]
    data: Data
    split: Split
    threat: Threat
    run: RunDirectory | None = None
    notes: list[str] = field(default_factory=list)


def evaluate_saved(
    target: str, options: Mapping[str, Any], *, out: Path | None = None, arguments: Sequence[str] = ()
) -> tuple[dict[str, Any], Path | None] | None:
    """Evaluate a run, a checkpoint file or a model's spec. `options` has dotted keys, such as "threat.eps".

    Gives the result and the folder that holds it, or None in the processes that do not write.
    """
    settings = nested({"evaluation.radii": (), **options})
    request = validated(Request, settings)
    if request.evaluation.split == "none":
        raise InputError("Choose a split to evaluate: test or validation.")
    with World.join(request.device) as world:
        path = Path(target).expanduser()
        if path.suffix == ".safetensors" and RunDirectory.holds_run(path.parent) and not request.model.weights:
            request = request.model_copy(update={"model": request.model.model_copy(update={"weights": str(path)})})
            path = path.parent
        is_run = RunDirectory.holds_run(path) or (path.is_dir() and not request.model.weights)
        subject = _from_run(path, request, settings) if is_run else _from_checkpoint(target, request, settings)
        out = out or world.broadcast(_usual_folder(subject, request))
        if world.is_writer:
            _introduce([*subject.data.notes, *subject.notes], out, request.evaluation.protocol)
        record = evaluate_split(
            subject.model.to(world.device),
            subject.data,
            subject.split,
            subject.threat,
            request.evaluation,
            seed=request.seed,
            out=out,
            world=world,
            replace=False,
            foreign=subject.run is None,
            about_model={"name": target, **subject.about_model, "notes": subject.notes},
            arguments=[target, *arguments],
        )
    return (record, out) if world.is_writer else None


def _from_run(path: Path, request: Request, settings: Mapping[str, Any]) -> _Subject:
    if fixed := sorted(request.model.model_fields_set - {"spec", "weights"}):
        raise InputError(f"A run records its own {fixed[0]}. Leave that option out.")
    run = open_run(path, model=request.model.spec)
    if request.model.weights:
        load_weights(run.model, read_weights(request.model.weights), request.model.weights)

    recorded = {section: dict(run.config.get(section, {})) for section in ("data", "threat")}
    own = validated(DataConfig, recorded["data"], prefix="data")
    _refuse_contradictions(run, own, request.data)
    if "source" in settings.get("data", {}):
        if not same_source(own.source, request.data.source):
            recorded["data"] |= dict.fromkeys(OF_ONE_FILE)
    elif own.source == PYTHON_DATA:
        raise InputError(f"{path} was trained on data given in Python. Name test data with --data, or use im.evaluate.")
    if request.threat.norm and norm_order(request.threat.norm) != run.threat.p:
        recorded["threat"]["eps"] = None  # a radius means nothing under another norm
    full = validated(Request, merged(recorded, settings))

    held_out = request.evaluation.split == "validation"
    data = load_data(full.data, preprocessing=run.manifest.preprocessing, for_training=held_out)
    threat = full.threat.build(data)
    check_protocol(request.evaluation, threat, data)
    if held_out:
        split = _held_out(data, run.config, run.manifest.fingerprint)
    else:
        split = data.unseen(run.manifest.split, trained_on=own.source)
    about = {"spec": run.config["model"]["spec"], "weights": request.model.weights or run.directory.best.name}
    return _Subject(run.model, about, data, split, threat, run.directory)


def _refuse_contradictions(run: OpenRun, own: DataConfig, given: DataConfig) -> None:
    """Options may say how to bring other data to the run's model, but not ask for another model or split."""
    names, shape = run.manifest.class_names, run.manifest.input_shape
    if given.classes:
        classes = [tidy(name) for name in given.classes]
        moved = any(name in names and names.index(name) != index for index, name in enumerate(classes))
        if moved or len(classes) != len(names):
            raise InputError(
                f"The run's classes are {listed(names)}, and it matches the data's to them by name. Leave out "
                "--classes, or use it to give the data's own name for each of those, in that order."
            )
    if run.manifest.kind == "image":
        for option, value, fitting in (
            ("--channels", given.channels, shape[0]),
            ("--image-size", given.image_size, min(shape[1:])),
        ):
            if value not in (None, fitting):
                raise InputError(
                    f"The run's model takes {spell(shape)} images. Leave out {option}, or give {option} {fitting} "
                    "to convert other images to that."
                )
    if given.drop and set(given.drop) != set(own.drop):
        raise InputError(
            "A run reads the columns that it was trained on, and ignores any others. Leave out --drop; "
            "--immutable puts a column beyond the attacker's reach."
        )
    for key in sorted(given.model_fields_set & {"test_fraction", "split_seed"}):
        if getattr(given, key) != getattr(own, key):
            raise InputError(f"A run records its own split. Leave out data.{key}.")


def _held_out(data: Data, config: Mapping[str, Any], fingerprint: str) -> Split:
    count = config.get("validation", {}).get("examples")
    if not count or data.fingerprint != fingerprint:
        raise InputError("The run held out no examples of this data. Leave out --split, to use the test split.")
    return data.hold_out(count)[1]


def _from_checkpoint(target: str, request: Request, settings: Mapping[str, Any]) -> _Subject:
    config = _model_config(target, request.model)
    if "source" not in settings.get("data", {}):
        raise InputError(f"{target} is not a run, so it has no data of its own. Name the test data with --data.")
    if request.evaluation.split != "test":
        raise InputError("Only a run has held-out data. Leave out --split, and give the examples as --data.")
    data = load_data(request.data, for_training=False)
    threat = request.threat.build(data)
    built = build_model(config, input_shape=data.input_shape, n_classes=len(data.class_names), seed=request.seed)
    about = built.config.model_dump(include={"spec", "weights", "activation", "mean", "std"})
    if not request.data.classes:
        _check_classes(built.model, data)
    notes = list(built.notes)
    if config.weights is None and (config.names_a_file or not config.pretrained):
        notes.append(f"No weights were loaded: the model is as {target} makes it. Give a checkpoint with --weights.")
    return _Subject(built.model, about, data, data.unseen(None), threat, notes=notes)


def _check_classes(model: nn.Module, data: Data) -> None:
    """Names are numbered in order, so one that is missing would shift the labels after it. Indices cannot shift."""
    names = data.class_names
    if names != [str(index) for index in range(len(names))]:
        outputs = probe(model, data.input_shape).n_classes
        if outputs > len(names):
            raise InputError(
                f"The model scores {outputs} classes, but {data.name} has {len(names)} ({listed(names, 10)}), so "
                f"their outputs are unknown. List all {outputs} in the model's order with --classes."
            )


def _model_config(target: str, given: ModelConfig) -> ModelConfig:
    """The argument is a model's spec, or else a checkpoint's file, perhaps as FILE:ENTRY."""
    as_spec = given.model_copy(update={"spec": target})
    if given.weights or as_spec.names_a_file or target.startswith(TIMM_PREFIX):
        if given.spec:
            raise InputError(f"{target} and --model both name the model. Give it once, and its file as --weights.")
        return as_spec
    if not any(Path(name).expanduser().is_file() for name in (target, target.rpartition(":")[0])):
        raise InputError(
            f"There is no run or checkpoint at {target}. If that names a model, give its checkpoint with --weights."
        )
    return given.model_copy(update={"weights": target})


def _usual_folder(subject: _Subject, request: Request) -> Path | None:
    """A name that the same question gets again, so that repeating a command resumes it."""
    if subject.run is None or not os.access(subject.run.path, os.W_OK):
        return None
    config, threat = request.evaluation, subject.threat
    question = [
        weights_digest(subject.model),
        [digest([chunk]) for chunk in subject.split.chunks()],
        digest([subject.split.labels]),
        threat.to_dict(),
        config.model_dump(exclude={"batch_size"}),
        request.seed,
    ]
    code = hashlib.sha256(repr(question).encode()).hexdigest()[:8]
    return subject.run.evaluations / f"{config.protocol}-{threat.name}-{threat.eps:.3g}-{code}"


def _introduce(notes: Sequence[str], out: Path | None, protocol: str) -> None:
    for note in notes:
        say(note)
    is_long = protocol in ("autoattack", "reference")
    if out is not None and Journal(out).has_begun:
        say(f"Found earlier work in {out}.")
    elif is_long and out is not None:
        say(f"Saving progress in {out}. If this is stopped, the same command resumes it.")
    elif is_long:
        say("Progress is not being saved. With --out DIR, an evaluation that is stopped can be resumed.")
