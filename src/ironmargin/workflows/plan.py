"""From a configuration to everything that a run needs, checked before anything is written."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ironmargin import __version__
from ironmargin.config import defaults
from ironmargin.config.settings import Config
from ironmargin.data import Data, Split, load_data, load_extra
from ironmargin.data.split import as_inputs
from ironmargin.errors import InputError, IronmarginWarning
from ironmargin.models import ARCHITECTURE_VERSION, Built, build_model, default_spec, head_parameters, restore_model
from ironmargin.objectives import OBJECTIVES, Objective, make_objective, option_names
from ironmargin.runs.directory import Manifest
from ironmargin.runtime.devices import describe_hardware
from ironmargin.runtime.world import World
from ironmargin.threats import Threat
from ironmargin.training.batches import Batches
from ironmargin.training.placement import placed
from ironmargin.training.schedule import Schedule
from ironmargin.training.step import Stepper


@dataclass(frozen=True)
class Plan:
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

    @contextmanager
    def ready(self, world: World) -> Iterator[tuple[Stepper, Batches]]:
        """What takes a step, and what makes its batch."""
        training, seed = self.config.training, self.config.seed
        assert training.epochs is not None
        batches = Batches(self.train, len(self.data.class_names), training, seed=seed, world=world, extra=self.extra)
        schedule = Schedule(self.objective, training, training.epochs * batches.steps_per_epoch)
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
            objective=str(self.objective),
            hardware=describe_hardware(world.device) + f", {world.size} processes" * (world.size > 1),
        )


def make_plan(
    config: Config, *, module: nn.Module | None = None, given: Any = None, trained: Path | None = None
) -> Plan:
    """`module` and `given` are a model and data from Python. A run that continues gives weights that it `trained`."""
    kind = OBJECTIVES[config.objective["name"]]
    config = config if trained else defaults.declared_defaults(config, kind)
    data = load_data(config.data, given=given)
    threat = config.threat.build(data)
    count = defaults.held_out_count(config.validation, data)
    if data.validation is None and count >= len(data.train):
        raise InputError(
            f"validation.examples is {count:,}, but there are {len(data.train):,} training examples. Lower it."
        )
    train, held_out = data.hold_out(count) if count else (data.train, None)
    held_out = held_out or None
    if held_out is None and (config.evaluation.split == "validation" or config.validation.select not in (None, "last")):
        raise InputError("No examples are held out, so none can be scored. Raise validation.examples.")
    if config.threat.bounds != "data":
        for chunk in data.train.chunks():
            threat.check(as_inputs(chunk))

    n_classes = len(data.class_names)
    section = config.objective if trained else defaults.attack_defaults(config.objective, kind, len(train))
    objective = make_objective(section, threat)
    two_class_form = getattr(objective, "binary", False) or getattr(objective, "form", None) == "binary"
    if two_class_form and n_classes != 2:
        raise InputError(f"{objective} is for two classes, and the data has {n_classes}. Choose another form.")

    built = _built(config, data, len(train), module, trained)
    training = defaults.training_defaults(config.training, built.config, data, train.labels)
    if training.backbone_lr_scale < 1 and not (defaults.starts_trained(built.config) or built.config.needs_users_code):
        warnings.warn(
            f"The backbone has a lower rate, as for fine-tuning, but {built.config.spec} starts from random weights. "
            "Give a pretrained model with --model timm:NAME or --weights.",
            IronmarginWarning,
            stacklevel=2,
        )
    extra = None if training.extra_data is None else load_extra(training.extra_data, like=data)
    resolved = {
        "model": built.config,
        "threat": config.threat.model_copy(update={"norm": threat.name, "eps": threat.eps}),
        "objective": {"name": section["name"]}
        | {key: getattr(objective, key) for key in option_names(section["name"])},
        "training": training,
        "validation": defaults.validation_defaults(
            config.validation, training, objective, train.labels, len(held_out or ())
        ),
    }
    return Plan(
        config.model_copy(update=resolved), data, train, held_out, extra, threat, objective, built.model, built.notes
    )


def _built(config: Config, data: Data, examples: int, module: nn.Module | None, trained: Path | None) -> Built:
    model = config.model
    sizes: dict[str, Any] = {"input_shape": data.input_shape, "n_classes": len(data.class_names)}
    if trained:
        return Built(restore_model(model, trained, module=module, **sizes), model, ())
    if model.spec is None and model.weights is None and module is None:
        model = model.model_copy(update={"spec": default_spec(data.kind, data.input_shape, examples)})
    return build_model(model, statistics=data.statistics, for_training=True, module=module, seed=config.seed, **sizes)


def _fingerprint(split: Split) -> str:
    digest = hashlib.sha256(split.labels.numpy().tobytes())
    for chunk in split.chunks():
        digest.update(chunk.contiguous().numpy().data)
    return digest.hexdigest()
