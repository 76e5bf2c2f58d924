"""A run's configuration: its sections, and how recipes, files and options combine into one."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from ironmargin.config import recipes
from ironmargin.data import Data, DataConfig
from ironmargin.errors import InputError, check_choice
from ironmargin.evaluation import EvaluationConfig
from ironmargin.models import ModelConfig
from ironmargin.objectives import Objective, option_names
from ironmargin.runs.yaml_files import parse_yaml, read_yaml
from ironmargin.settings import Number, Settings, parse_number, validated
from ironmargin.threats import Threat, make_threat
from ironmargin.training.config import TrainingConfig

DEFAULT_OBJECTIVE = "adv-comp-sum"

ConfigSource = str | PathLike[str] | Mapping[str, Any] | None

# `data: digits` stands for `data: {source: digits}`.
_MAIN_KEYS = {"data": "source", "model": "spec", "objective": "name"}


def _plain(value: Any) -> Any:
    """NumPy and torch values as the numbers and lists that a configuration can store."""
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    return value.tolist() if hasattr(value, "tolist") else value


class ThreatConfig(Settings):
    """The `threat` section. The data supplies what is left out: its usual radius, its bounds and its scale."""

    norm: str | None = None
    eps: Number | None = Field(default=None, ge=0)
    bounds: Literal["data", "none"] | tuple[Any, Any] = "data"

    @field_validator("bounds", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else _plain(value)

    def build(self, data: Data) -> Threat:
        bounds = {"data": data.bounds, "none": None}[self.bounds] if isinstance(self.bounds, str) else self.bounds
        threat = make_threat(self.norm or "linf", 0, bounds=bounds, scale=data.scale)
        eps = data.usual_radius(threat.name) if self.eps is None else self.eps
        if eps is None:
            example = {
                "image": "8/255 for natural images under ℓ∞",
                "table": "0.1, in standard deviations of each column",
            }
            hint = f", such as {example[data.kind]}" if data.kind in example else ", in the units of the inputs"
            raise InputError(f"{data.name} has no usual {threat.name} radius. Give one with --eps{hint}.")
        threat = threat.with_eps(eps)
        threat.check_radius()
        return threat


class ValidationConfig(Settings):
    """The `validation` section: the held-out training data that chooses the checkpoint."""

    examples: int | None = Field(default=None, ge=0)
    every: int | None = Field(default=None, ge=1)
    select: Literal["robust", "balanced-robust", "clean", "balanced-clean", "last"] | None = None


class Config(Settings):
    """Everything that defines a run. docs/configuration.md describes each key."""

    about: dict[str, Any] | None = None
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    threat: ThreatConfig = ThreatConfig()
    objective: dict[str, Any] = Field(default={}, validate_default=True)
    training: TrainingConfig = TrainingConfig()
    validation: ValidationConfig = ValidationConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"

    @field_validator("objective")
    @classmethod
    def _known_options(cls, section: dict[str, Any]) -> dict[str, Any]:
        options = {key: _plain(value) for key, value in section.items() if key != "name" and value is not None}
        name = section.get("name", DEFAULT_OBJECTIVE)
        for key, value in options.items():
            check_choice(f"option of {name}", key, option_names(name))
            if callable(value):
                raise ValueError(f"{key} is a function, which a run cannot record. Use it in your own training loop.")
            if isinstance(value, str) and value.isdigit():
                options[key] = int(value)
            elif isinstance(value, str) and not value[:1].isalpha():  # a fraction, or a number in quotes
                options[key] = parse_number(value)
        option_names(name)
        return {"name": name, **options}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set() if self.about else {"about"})


def read_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What a recipe, file or mapping says, with `overrides` (whose keys may be dotted) on top, and no defaults."""
    changes = nested(overrides or {})
    if source is None or isinstance(source, Mapping):
        return merged(nested(source or {}), changes)
    if not isinstance(source, str | PathLike):
        raise InputError(
            f"The configuration must be a recipe's name, a file or a mapping, not a {type(source).__name__}. "
            "Pass a model as model=, and data as data=."
        )
    if not Path(source).is_file() and Path(source).suffix.lower() not in (".yaml", ".yml", ".json"):
        if Path(source).is_dir():
            raise InputError(f"{source} is a folder. Give data with --data, and a run to continue with --resume.")
        return merged(nested(recipes.recipe(str(source))), changes)

    content = read_yaml(Path(source))
    if not isinstance(content, Mapping):
        raise InputError(f"{source} holds no settings. Write lines such as `data: digits`; data files go with --data.")
    settings = nested(content)
    spec = flattened(settings).get("model.spec")
    if ModelConfig(spec=str(spec)).names_a_file and "model.spec" not in flattened(changes):
        raise InputError(
            f"{source} names the Python file {spec}, and a configuration never runs code by itself. "
            "If you trust that file, name it with --model too (model= in Python)."
        )
    return merged(settings, changes)


def parse_config(settings: Mapping[str, Any]) -> Config:
    return validated(Config, settings)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key.path=value` options as a mapping. Values are YAML: 0.5, true, [crop, flip]."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, such as objective.nu=0.5, not {assignment!r}.")
        settings[key.strip()] = parse_yaml(value, f"--set {assignment}", key=key.strip())
    return settings


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in their full form: dotted keys and shorthands become sections, and empty sections go."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        section, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        elif section in _MAIN_KEYS and isinstance(value, str | PathLike):
            value = {_MAIN_KEYS[section]: str(value)}
        if isinstance(value, Mapping):
            earlier = result.get(section)
            value = {**(earlier if isinstance(earlier, dict) else {}), **value}
        if value is not None or section not in Config.model_fields:
            result[section] = value
    return result


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `nested`: each setting under its dotted key."""
    flat: dict[str, Any] = {}
    for section, value in settings.items():
        flat |= {f"{section}.{key}": v for key, v in value.items()} if isinstance(value, Mapping) else {section: value}
    return flat


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` on top of `base`, both in full form. Another objective keeps only the options that all of them have."""
    result = dict(base)
    for section, value in changes.items():
        earlier = result.get(section)
        if not (isinstance(earlier, Mapping) and isinstance(value, Mapping)):
            result[section] = value
            continue
        if section == "objective" and "name" in earlier and value.get("name", earlier["name"]) != earlier["name"]:
            # What the attack maximises is part of an objective's definition.
            common = {field.name for field in fields(Objective)} - {"attack_maximises"}
            earlier = {key: option for key, option in earlier.items() if key in common}
        result[section] = {**earlier, **value}
    return result
