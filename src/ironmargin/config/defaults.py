"""The trainer's defaults, chosen from the data's size and shape. They may change, so a run records what it used."""

import math
from typing import Any

from torch import Tensor

from ironmargin.config.settings import Config, ValidationConfig, flattened, nested, parse_config
from ironmargin.data import Data
from ironmargin.models import ModelConfig
from ironmargin.models.kinds import starts_trained
from ironmargin.objectives import Objective
from ironmargin.runtime.tasks import is_imbalanced
from ironmargin.settings import S
from ironmargin.threats import Threat
from ironmargin.training.config import TrainingConfig

_FEWEST_STEPS = 1000
_MANY_EXAMPLES = 5000
_DRAWS = 10  # a random draw costs and finds less than a gradient step (Engstrom et al. 2019)


def _filled(settings: S, **defaults: Any) -> S:
    missing = {key: value for key, value in defaults.items() if getattr(settings, key) in (None, "auto")}
    return settings.model_copy(update=missing)


def _is_imbalanced(labels: Tensor) -> bool:
    return is_imbalanced(labels.bincount().tolist())


def held_out_count(config: ValidationConfig, data: Data) -> int:
    if config.examples is not None:
        return config.examples
    return 1024 if data.validation is not None else min(1024, len(data.train) // 10)


def training_defaults(config: TrainingConfig, model: ModelConfig, data: Data, labels: Tensor) -> TrainingConfig:
    """`labels` are those of the examples that will be trained on."""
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
        balance="sampling" if _is_imbalanced(labels) else "none",
    )
    if config.optimizer == "adamw":
        lr, weight_decay = (3e-4 if fine_tuning else 2e-3), 0.05
    else:
        lr, weight_decay = (0.01 if fine_tuning else 0.2), (5e-4 if count >= _MANY_EXAMPLES else 3e-3)
    return _filled(config, lr=lr, weight_decay=weight_decay, augment=_augmentation(data, config.epochs or 0))


def _augmentation(data: Data, epochs: int) -> tuple[str, ...]:
    """Moving the image costs a short run more than it saves, since such a run has no time to overfit."""
    movement = () if epochs < 10 else ("shift",) if epochs < 50 else ("crop",)
    return tuple(chosen for name in data.augment for chosen in (movement if name == "crop" else (name,)))


def validation_defaults(
    config: ValidationConfig, training: TrainingConfig, objective: Objective, labels: Tensor, held_out: int
) -> ValidationConfig:
    assert training.epochs is not None and training.batch_size is not None
    # With short epochs, validating after each would take as long as training.
    every = 1 if len(labels) >= 100 * training.batch_size else math.ceil(training.epochs / 10)
    select = "robust" if objective.is_adversarial else "clean"
    if _is_imbalanced(labels):
        select = f"balanced-{select}"
    return _filled(config, examples=held_out, every=every, select=select if held_out else "last")


def declared_defaults(config: Config, kind: type[Objective]) -> Config:
    """The objective's own `trainer_defaults`, for the settings that were left open."""
    given = flattened(config.model_dump(exclude_unset=True) | {"objective": config.objective})
    missing = {key: value for key, value in kind.trainer_defaults.items() if given.get(key) in (None, "auto")}
    if given.get("model.weights"):
        missing.pop("model.spec", None)  # the checkpoint says which model it is
    if "training.optimizer" in kind.trainer_defaults and "training.optimizer" not in missing:
        missing.pop("training.lr", None)  # a rate suits only the optimiser that it was chosen for
    return parse_config(nested(given | missing)) if missing else config


def attack_defaults(section: dict[str, Any], kind: type[Objective], examples: int, threat: Threat) -> dict[str, Any]:
    """Where the trainer departs from the base constructor. A default that the class sets for itself stays."""
    usual = Objective.__dataclass_fields__
    own = {name: field.default for name, field in kind.__dataclass_fields__.items() if field is not usual.get(name)}
    chosen = own | section
    if not kind.is_adversarial or chosen.get("attack_rule", "sign") != "sign":
        return section
    sizes = chosen.get("attack_step_size")
    steps = 2 if examples >= _MANY_EXAMPLES else 5
    if not any(part.can_project for part in threat.parts):
        steps = _DRAWS
    defaults: dict[str, Any] = {"attack_steps": len(sizes) if isinstance(sizes, list | tuple) else steps}
    if kind.uses_clean_logits:  # a term that compares x′ with x is flat at x, so its first step would be blind
        defaults["attack_maximises"] = "guided"
    return {key: value for key, value in defaults.items() if key not in own} | section
