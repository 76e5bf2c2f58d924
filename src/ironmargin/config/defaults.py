"""The trainer's defaults, chosen from the data's size and shape. They may change, so a run records what it used."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ironmargin.config.settings import (
    DEFAULT_OBJECTIVE,
    SMALL_SET_OBJECTIVE,
    Config,
    Unchosen,
    ValidationConfig,
    flattened,
    nested,
    parse_config,
)
from ironmargin.data import Data
from ironmargin.models import ModelConfig
from ironmargin.models.kinds import starts_trained
from ironmargin.objectives import Objective
from ironmargin.runtime.tasks import is_imbalanced
from ironmargin.settings import S
from ironmargin.threats import Threat
from ironmargin.training.config import TrainingConfig

_FEWEST_STEPS = 1000
_BRIEF = 10  # epochs
_MANY_EXAMPLES = 5000
_DRAWS = 10  # a random draw costs and finds less than a gradient step (Engstrom et al. 2019)
_FEW_CLASSES = 10  # with many, every label starts improbable, and there a bounded loss is flat
_SOME_PHOTOGRAPHS, _PHOTOGRAPHS_SEEN = 1000, 76_800
_PHOTOGRAPH_SETTINGS = {
    "model.spec": "rescnn",
    "training.batch_size": 128,
    "training.optimizer": "muon",
    "training.muon_weight_decay": 0.6,
    "training.decay": "linear",
    "validation.select": "last",  # so few held-out images favour earlier weights by chance, which are less accurate
}
# AdamW's steps do not grow with the weights, whose size differs eightfold between checkpoints of one ResNet.
_BACKBONE_STEP = 0.012  # of that size
_SLOWEST_BACKBONE = 0.3  # a lower `backbone_lr_scale` slows the backbone, and no longer quickens the head


def _filled(settings: S, **defaults: Any) -> S:
    missing = {key: value for key, value in defaults.items() if getattr(settings, key) in (None, "auto")}
    return settings.model_copy(update=missing)


def has_imbalanced_classes(labels: Tensor) -> bool:
    return is_imbalanced(labels.bincount().tolist())


def held_out_count(config: ValidationConfig, data: Data) -> int:
    if config.examples is not None:
        return config.examples
    return 1024 if data.validation is not None else min(1024, len(data.train) // 10)


def _are_photographs(data: Data) -> bool:
    return data.input_shape[0] == 3 and "crop" in data.augment


def _takes_photograph_settings(config: Config, data: Data, examples: int) -> bool:
    """They were tuned together, so another network, or a rate or decay that is meant for SGD, rules them out."""
    model, training = config.model, config.training
    is_rescnn = model.spec in (None, _PHOTOGRAPH_SETTINGS["model.spec"]) and model.weights is None
    is_muon = training.optimizer == "muon" or {training.optimizer, training.lr, training.weight_decay} == {None}
    return is_rescnn and is_muon and _are_photographs(data) and _SOME_PHOTOGRAPHS <= examples < _MANY_EXAMPLES


def small_set_defaults(config: Config, data: Data, labels: Tensor, threat: Threat) -> tuple[Config, str | None]:
    """What the studies of small sets found best, for the settings that were left open, and why."""
    if _takes_photograph_settings(config, data, len(labels)):
        epochs = config.training.epochs or max(24, math.ceil(_PHOTOGRAPHS_SEEN / len(labels)))
        by_size = {"training.epochs": epochs} | ({} if epochs < _BRIEF else {"training.augment": data.augment})
        chosen = _with_missing(config, _PHOTOGRAPH_SETTINGS | by_size)
        return chosen, "A few thousand photographs overfit, so the defaults here have a strong weight decay."
    is_studied = (
        len(labels) < _MANY_EXAMPLES
        and len(data.class_names) <= _FEW_CLASSES
        and threat.is_lp
        and not (_are_photographs(data) or has_imbalanced_classes(labels) or starts_trained(config.model))
    )
    if not (is_studied and isinstance(config.objective["name"], Unchosen)):
        return config, None
    attack = {key: value for key, value in config.objective.items() if key not in DEFAULT_OBJECTIVE}
    return (
        config.model_copy(update={"objective": SMALL_SET_OBJECTIVE | attack}),
        "A network can learn the wrong labels of a small set, so the default loss is a bounded one, sup-comp-sum.",
    )


def _weight_size(network: nn.Module) -> float:
    """The median of its matrices' and kernels' root mean squares."""
    sizes = [weight.detach().float().square().mean().sqrt().cpu() for weight in network.parameters() if weight.ndim > 1]
    return float(torch.stack(sizes).median()) if sizes else 0


def _fine_tuning_rate(config: TrainingConfig, network: nn.Module) -> float:
    """AdamW's, to two digits."""
    rate = _BACKBONE_STEP * _weight_size(network) / max(config.backbone_lr_scale, _SLOWEST_BACKBONE)
    return float(f"{rate:.2g}") or 3e-4


def training_defaults(
    config: TrainingConfig, model: ModelConfig, network: nn.Module, data: Data, labels: Tensor
) -> TrainingConfig:
    """`network` has its starting weights, and `labels` are those of the examples that will be trained on."""
    count = len(labels)
    fine_tuning = starts_trained(model)
    large_inputs = math.prod(data.input_shape) > 3 * 96 * 96
    many_images = data.kind == "image" and count >= _MANY_EXAMPLES
    batch_size = config.batch_size or min(
        count, 128 if count >= _MANY_EXAMPLES and not large_inputs else 64 if count >= 500 else 32
    )
    config = _filled(
        config,
        batch_size=batch_size,
        epochs=min(100, max(10 if fine_tuning else 20, math.ceil(_FEWEST_STEPS / math.ceil(count / batch_size)))),
        optimizer="adamw" if fine_tuning else "muon" if many_images else "sgd",
        balance="sampling" if has_imbalanced_classes(labels) else "none",
    )
    # Nothing tells whether the user's own network is trained, except a backbone that is spared.
    is_trained = fine_tuning or config.backbone_lr_scale < 1
    if config.optimizer == "adamw":
        lr, weight_decay = config.lr or (_fine_tuning_rate(config, network) if is_trained else 2e-3), 0.05
    else:
        lr, weight_decay = (0.01 if is_trained else 0.2), (5e-4 if count >= _MANY_EXAMPLES else 3e-3)
    return _filled(config, lr=lr, weight_decay=weight_decay, augment=_augmentation(data, config.epochs or 0))


def _augmentation(data: Data, epochs: int) -> tuple[str, ...]:
    """Moving the image costs a short run more than it saves, since such a run has no time to overfit."""
    movement = () if epochs < _BRIEF else ("shift",) if epochs < 50 else ("crop",)
    return tuple(chosen for name in data.augment for chosen in (movement if name == "crop" else (name,)))


def validation_defaults(
    config: ValidationConfig, training: TrainingConfig, objective: Objective, labels: Tensor, held_out: int
) -> ValidationConfig:
    assert training.epochs is not None and training.batch_size is not None
    # With short epochs, validating after each would take as long as training.
    every = 1 if len(labels) >= 100 * training.batch_size else math.ceil(training.epochs / 10)
    select = "robust" if objective.is_adversarial else "clean"
    if has_imbalanced_classes(labels):
        select = f"balanced-{select}"
    return _filled(config, examples=held_out, every=every, select=select if held_out else "last")


def declared_defaults(config: Config, kind: type[Objective]) -> Config:
    """The objective's own `trainer_defaults`, for the settings that were left open."""
    return _with_missing(config, kind.trainer_defaults)


def _with_missing(config: Config, defaults: Mapping[str, Any]) -> Config:
    given = flattened(config.model_dump(exclude_unset=True) | {"objective": config.objective})
    missing = {key: value for key, value in defaults.items() if given.get(key) in (None, "auto")}
    if given.get("model.weights"):
        missing.pop("model.spec", None)  # the checkpoint says which model it is
    if "training.optimizer" in defaults and "training.optimizer" not in missing:
        missing.pop("training.lr", None)  # a rate suits only the optimiser that it was chosen for
    return parse_config(nested(given | missing)) if missing else config


def attack_defaults(config: Config, kind: type[Objective], data: Data, examples: int, threat: Threat) -> dict[str, Any]:
    """Where the trainer departs from the base constructor. A default that the class sets for itself stays."""
    section = config.objective
    usual = Objective.__dataclass_fields__
    own = {name: field.default for name, field in kind.__dataclass_fields__.items() if field is not usual.get(name)}
    chosen = own | section
    if not kind.is_adversarial or chosen.get("attack_rule", "sign") != "sign":
        return section
    sizes = chosen.get("attack_step_size")
    steps = 2 if examples >= _MANY_EXAMPLES or _takes_photograph_settings(config, data, examples) else 5
    if not any(part.can_project for part in threat.parts):
        steps = _DRAWS
    defaults: dict[str, Any] = {"attack_steps": len(sizes) if isinstance(sizes, list | tuple) else steps}
    if kind.uses_clean_logits:  # a term that compares x′ with x is flat at x, so its first step would be blind
        defaults["attack_maximises"] = "guided"
    return {key: value for key, value in defaults.items() if key not in own} | section
