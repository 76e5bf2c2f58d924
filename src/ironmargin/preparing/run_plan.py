"""From a configuration to everything that a run needs, checked before anything is written."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ironmargin import __version__
from ironmargin.config import defaults
from ironmargin.config.objective import Given, build_objective, class_of, own_record, recorded_options, title_of
from ironmargin.config.settings import Config
from ironmargin.data import Data, Split, load_data, load_extra
from ironmargin.data.split import as_inputs
from ironmargin.errors import InputError, IronmarginWarning
from ironmargin.formatting import counted
from ironmargin.models import (
    ARCHITECTURE_VERSION,
    Built,
    ModelConfig,
    build_model,
    default_spec,
    head_parameters,
    restore_model,
)
from ironmargin.models.kinds import starts_trained
from ironmargin.models.runs import open_run
from ironmargin.objectives import OBJECTIVES, Objective, check_options, has_own_constructor, objective_class
from ironmargin.preparing.own_preprocessing import for_fine_tuning
from ironmargin.preparing.table_inputs import check_same_inputs, encoded_as_before, preprocessing_of
from ironmargin.runtime.devices import describe_hardware
from ironmargin.runtime.fingerprints import weights_digest
from ironmargin.runtime.tasks import is_signal
from ironmargin.runtime.user_code import refuse_stored_code
from ironmargin.runtime.world import World
from ironmargin.storage.directory import Manifest, OwnObjective, RunDirectory
from ironmargin.tabular.wording import column_lines, describe_columns
from ironmargin.threats import Threat
from ironmargin.training.batches import Batches
from ironmargin.training.placement import placed
from ironmargin.training.schedule import Schedule
from ironmargin.training.step import Stepper

_TWELVE_BITS = 16  # their white, once 16 bits are read as 8


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to start. `config` has every default filled in."""

    config: Config
    data: Data
    train: Split
    held_out: Split | None
    extra: Split | None
    threat: Threat
    objective: Objective
    model: nn.Module
    notes: tuple[str, ...]
    own_objective: OwnObjective | None = None
    has_new_head: bool = False

    @property
    def is_in_deviations(self) -> bool:
        """Whether the threat has a table's scale. An instance brings its own."""
        has_budgets = not self.threat.is_in_deviations
        return (
            self.data.kind == "table"
            and not self.config.threat.is_an_instance
            and self.threat.scale is not None
            and not has_budgets
        )

    @contextmanager
    def ready(self, world: World) -> Iterator[tuple[Stepper, Batches]]:
        """What takes a step, and what makes its batch."""
        training, seed = self.config.training, self.config.seed
        assert training.epochs is not None
        batches = Batches(self.train, len(self.data.class_names), training, seed=seed, world=world, extra=self.extra)
        schedule = Schedule(self.objective, training, training.epochs * batches.steps_per_epoch)
        if isinstance(teacher := self.objective._state.teacher, nn.Module):
            teacher.to(world.device)
        head = head_parameters(self.model, self.data.input_shape)
        with placed(self.model, head, self.train.inputs([0, -1]), training, world) as on_device:
            yield Stepper(on_device, head, schedule, seed=seed, world=world), batches

    def manifest(self, world: World) -> Manifest:
        return Manifest(
            version=__version__,
            architecture_version=ARCHITECTURE_VERSION,
            class_names=list(self.data.class_names),
            input_shape=list(self.data.input_shape),
            kind=self.data.kind,
            preprocessing=self.data.preprocessing,
            split=self.data.split_record | {"held_out": len(self.held_out or ())},
            fingerprint=self.data.fingerprint,
            extra_fingerprint=None if self.extra is None else _fingerprint(self.extra),
            threat=self.threat.to_dict(),
            objective=title_of(self.objective),
            own_objective=self.own_objective,
            teacher_fingerprint=weights_digest(self.objective._state.teacher),
            hardware=describe_hardware(world.device) + (f", {world.size} processes" if world.size > 1 else ""),
        )


def make_plan(
    config: Config,
    *,
    module: nn.Module | None = None,
    given: Any = None,
    resuming: bool = False,
    trained: Path | None = None,
    objective: Given | None = None,
    threat: Threat | Sequence[str] | None = None,
) -> RunPlan:
    """`module`, `given` (data), `objective` and `threat` come from the call, since a configuration holds no code.

    A run that continues gives the weights that it `trained`.
    """
    name = config.objective["name"]
    objective = objective or objective_class(name)
    kind = class_of(objective)
    check_options(config.objective, kind)
    names_a_model = config.model.spec is not None
    config = config if trained else defaults.declared_defaults(config, kind)
    if not resuming and module is None:
        config = config.model_copy(update={"data": for_fine_tuning(config.data, config.model, given)})
    # A run that continues keeps its classes and columns, even if a new run would read its data otherwise.
    recorded = RunDirectory(trained.parent).read_manifest().preprocessing if trained else None
    data = load_data(config.data, given=given, preprocessing=recorded)
    if config.model.spec == "provable" and not names_a_model and is_signal(data.input_shape):
        config = config.model_copy(update={"model": config.model.model_copy(update={"spec": "cnn1d"})})
    if data.kind == "image" and not trained:
        _refuse_dark_images(data)
    if data.schema and not trained:
        data = encoded_as_before(data, config, given)
        for source in (config.model.weights, config.training.teacher):
            check_same_inputs(data, preprocessing_of(source), source)
    threat = config.threat.build(data, threat)
    if data.scale is not None and threat.scale is None and threat.eps:
        warnings.warn(
            f"The threat {threat} has no scale, so it is in each column's own units, and no column is immutable. For "
            "standard deviations, set threat.eps in the configuration, and give the objective as a class.",
            IronmarginWarning,
            stacklevel=2,
        )
    count = defaults.held_out_count(config.validation, data)
    if data.validation is None and count >= len(data.train):
        raise InputError(
            f"validation.examples is {count:,}, but there are {len(data.train):,} training examples. Lower it."
        )
    train, held_out = data.hold_out(count) if count else (data.train, None)
    held_out = held_out or None
    if held_out is None and (config.evaluation.split == "validation" or config.validation.select not in (None, "last")):
        raise InputError("No examples are held out, so none can be scored. Raise validation.examples.")
    if config.threat.bounds != "data" or not config.threat.is_a_ball:
        for chunk in data.train.chunks():
            threat.check(as_inputs(chunk))

    n_classes, reason = len(data.class_names), None
    if not resuming:
        config, reason = defaults.small_set_defaults(config, data, train.labels, threat)
        if config.objective["name"] != name:
            name = config.objective["name"]
            objective = kind = objective_class(name)
    is_settled = trained or isinstance(objective, Objective) or has_own_constructor(kind)
    section = config.objective if is_settled else defaults.attack_defaults(config, kind, data, len(train), threat)
    objective = build_objective(section, threat, objective)
    options = section if has_own_constructor(kind) else _with_defaults(section, objective)
    if config.training.teacher is not None:
        if kind in OBJECTIVES.values():
            advice = "Name an objective that does, such as the one in examples/distillation.py."
            warnings.warn(f"{name} does not use training.teacher. {advice}", IronmarginWarning, stacklevel=3)
        objective = objective.with_state(teacher=_teacher(config.training.teacher, data))
    if module is not None and objective._state.teacher is module:
        raise InputError("The teacher is the model that is being trained. Give it copy.deepcopy(model).")
    two_class_form = getattr(objective, "binary", False) or getattr(objective, "form", None) == "binary"
    if two_class_form and n_classes != 2:
        raise InputError(f"{objective} is for two classes, and the data has {n_classes}. Choose another form.")

    built = _built(config, data, len(train), module, trained)
    training = defaults.training_defaults(config.training, built.config, built.model, data, train.labels)
    if training.backbone_lr_scale < 1 and not (starts_trained(built.config) or built.config.needs_users_code):
        warnings.warn(
            f"The backbone has a lower rate, as for fine-tuning, but {built.config.spec} starts from random weights. "
            "Give a pretrained model with --model timm:NAME or hf:NAME, or --weights.",
            IronmarginWarning,
            stacklevel=2,
        )
    extra = None if training.extra_data is None else load_extra(training.extra_data, like=data)
    resolved = {
        "model": built.config,
        "threat": config.threat.resolved(threat),
        "objective": {"name": name} | options,
        "training": training,
        "validation": defaults.validation_defaults(
            config.validation, training, objective, train.labels, len(held_out or ())
        ),
    }
    config, own = config.model_copy(update=resolved), own_record(objective, name, n_classes)
    notes = (*built.notes, *filter(None, [reason]), *(f"Warning: {message}" for _, message in threat.diagnose()))
    return RunPlan(config, data, train, held_out, extra, threat, objective, built.model, notes, own, built.has_new_head)


def _refuse_dark_images(data: Data) -> None:
    """A usual radius would cover most of their range, and few grey levels are left of them."""
    if all(chunk.dtype == torch.uint8 and chunk.max() <= _TWELVE_BITS for chunk in data.train.chunks()):
        raise InputError(
            f"The images of {data.name} are nearly black: no pixel is above {_TWELVE_BITS} of 255. That happens to "
            "12-bit scans in 16-bit files. Stretch them over the whole range of their type, as by multiplying by 16."
        )


def _with_defaults(section: dict[str, Any], objective: Objective) -> dict[str, Any]:
    """In the constructor's order. What was given stays, even if the objective has since made a tensor of it."""
    options = recorded_options(objective)
    return options | {key: value for key, value in section.items() if key not in options}


def _teacher(path: str, data: Data) -> nn.Module:
    spec = RunDirectory.open(path).read_config()["model"]["spec"]
    if ModelConfig(spec=spec).needs_users_code:
        cure = "give objective=instance.with_state(teacher=im.load(RUN, model=...)) in Python"
        refuse_stored_code(f"The teacher {path}", spec, cure)
    run = open_run(path)
    if (run.manifest.class_names, run.manifest.input_shape) != (list(data.class_names), list(data.input_shape)):
        raise InputError(f"The teacher {path} has other classes or inputs than {data.name}. Choose a run on such data.")
    return run.model


def _built(config: Config, data: Data, examples: int, module: nn.Module | None, trained: Path | None) -> Built:
    model = config.model
    sizes: dict[str, Any] = {"input_shape": data.input_shape, "n_classes": len(data.class_names)}
    if trained:
        return Built(restore_model(model, trained, module=module, **sizes), model, ())
    if model.spec is None and model.weights is None and module is None:
        model = model.model_copy(update={"spec": default_spec(data.kind, data.input_shape, examples)})
    sizes["class_names"] = data.class_names
    return build_model(model, statistics=data.statistics, for_training=True, module=module, seed=config.seed, **sizes)


def _fingerprint(split: Split) -> str:
    digest = hashlib.sha256(split.labels.numpy().tobytes())
    for chunk in split.chunks():
        digest.update(chunk.contiguous().numpy().data)
    return digest.hexdigest()


def banner(plan: RunPlan, path: Path, world: World, changes: Mapping[str, Any], *, precision: str) -> str:
    data, objective, training = plan.data, plan.objective, plan.config.training
    kinds = dict.fromkeys(f"{objective.attack_rule} step" if part.can_project else "draw" for part in plan.threat.parts)
    steps = " or ".join(counted(objective.attack_steps, kind) for kind in kinds)
    if plan.threat.is_union:
        steps += " under one part at random" if plan.threat.trains_on_one_part else " under each part"
    attack = f"{steps}, attack_maximises={objective.attack_maximises}"
    epochs = counted(training.epochs or 0, "epoch")
    rates = f"{training.optimizer} at {training.lr:g}"
    if training.optimizer == "muon":
        rates = f"muon at {training.muon_lr:g} with sgd at {training.lr:g}"
    threat = f"{plan.threat}, in standard deviations of each column" if plan.is_in_deviations else str(plan.threat)
    balance = "" if training.balance == "none" else f", classes balanced by {training.balance}"
    processes = f" in {world.size} processes" if world.size > 1 else ""
    rows = {
        "Data": f"{data.name}: {len(plan.train):,} examples and {len(plan.held_out or ()):,} held out, "
        f"{len(data.class_names)} classes, shape {'×'.join(map(str, data.input_shape))}",
        "Threat": threat,
        "Objective": title_of(objective),
        "Attack": attack if objective.is_adversarial else "",
        "Teacher": training.teacher,
        "Model": f"{plan.config.model.spec}, {sum(weight.numel() for weight in plan.model.parameters()):,} parameters",
        "Training": f"{epochs}, batch {training.batch_size}, {rates}, "
        f"augmentation: {', '.join(training.augment or ()) or 'none'}{balance}",
        "Device": f"{describe_hardware(world.device)}; training in {precision}{processes}",
        "Run": str(path),
        "Changed": "; ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items()),
    }
    lines = [f"{name:<11}{text}" for name, text in rows.items() if text]
    if data.schema:
        lines = ["", *column_lines(describe_columns(data.schema, data.count_missing(), plan.threat)), "", *lines]
    return "\n".join([*data.notes, *plan.notes, *lines])
