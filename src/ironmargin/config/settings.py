"""A run's configuration: its sections, and how recipes, files and options combine into one.

Importing this does not load torch, so that a mistyped key is refused at once.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from os import PathLike
from pathlib import Path, PurePath
from typing import Any, Literal

from pydantic import Field, field_validator

from ironmargin.config import recipes
from ironmargin.config.threat import ThreatConfig, layered, normalised
from ironmargin.data import DataConfig
from ironmargin.errors import InputError, check_choice
from ironmargin.evaluation import EvaluationConfig
from ironmargin.models import ModelConfig
from ironmargin.runtime.user_code import refuse_stored_code
from ironmargin.settings import Settings, flattened, parse_number, plain, validated
from ironmargin.storage.yaml_files import parse_yaml, read_yaml
from ironmargin.training.config import TrainingConfig

# docs/results.md has the evidence for both.
DEFAULT_OBJECTIVE = {"name": "pgd-at", "label_smoothing": 0.2}
SMALL_SET_OBJECTIVE = {"name": "sup-comp-sum", "tau": 1.5}

# The keys of `objectives.OBJECTIVES`, which loads torch.
OBJECTIVE_NAMES = (
    *("adv-comp-sum", "psal", "trades", "pgd-at", "sup-comp-sum", "sup-margin"),
    *("mart", "score", "certified", "gaussian-noise", "standard"),
)

ConfigSource = str | PathLike[str] | Mapping[str, Any] | None

PATH_KEYS = ("data.source", "model.weights", "training.extra_data", "training.teacher")

# `data: digits` stands for `data: {source: digits}`.
_MAIN_KEYS = {"data": "source", "model": "spec", "objective": "name", "threat": "spec"}


class Unchosen(str):
    """The name of the default objective where no setting has asked for it, so that the data may choose another."""


def is_own(objective: object) -> bool:
    """Whether this names a user's objective, such as "my.py:Mine", and not a built-in one."""
    return isinstance(objective, str) and (":" in objective or objective.endswith(".py"))


def short_name(objective: str) -> str:
    """For a label or a folder: "Mine" of "my.py:Mine"."""
    return objective.rpartition(":")[2]


class ValidationConfig(Settings):
    """The `validation` section: the held-out training data that chooses the checkpoint.

    Attributes:
        examples: How many examples to hold out. 0 turns validation off.
        every: Epochs between validations. The last epoch always has one.
        select: The accuracy that chooses the checkpoint, or `last` for the final weights.
    """

    examples: int | None = Field(default=None, ge=0)
    every: int | None = Field(default=None, ge=1)
    select: Literal["robust", "balanced-robust", "clean", "balanced-clean", "last"] | None = None


class Config(Settings):
    """Everything that defines a run. Each attribute that is not listed here is a section.

    Attributes:
        about: A recipe's description of itself. It does not affect training.
        seed: The seed of everything random, apart from the split of the data.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU when there is one.
    """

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
        from ironmargin.objectives import check_options, objective_class

        section = section if "name" in section else _with_default_objective(section)
        name = section["name"]
        if not isinstance(name, str):
            raise ValueError("name must be text. Give a class or an instance beside the configuration, as objective=.")
        options = {key: plain(value) for key, value in section.items() if key != "name"}
        if is_own(name):  # its options are checked once its class is there
            options = {key: value for key, value in options.items() if value is not None or key not in _common()}
        else:
            options = {key: value for key, value in options.items() if value is not None}
            check_options({"name": name, **options}, objective_class(name))
        for key, value in options.items():
            if callable(value):
                raise ValueError(f"{key} is a function, which a run cannot record. Give an instance, as objective=.")
            if isinstance(value, str) and ("/" in value or key in _common() or not is_own(name)):
                with suppress(InputError):  # a fraction, or a number in quotes
                    options[key] = int(value) if value.isdigit() else parse_number(value)
        return {"name": name, **options}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set() if self.about else {"about"})


def _common() -> set[str]:
    """The options that all objectives have."""
    from ironmargin.objectives import Objective

    return {field.name for field in fields(Objective)}


def _with_default_objective(options: Mapping[str, Any]) -> dict[str, Any]:
    from ironmargin.objectives import OBJECTIVES, option_names

    given = {key: value for key, value in options.items() if value is not None}
    for key in given:
        having = [name for name in OBJECTIVES if key in option_names(name)]
        if having and DEFAULT_OBJECTIVE["name"] not in having:
            raise ValueError(
                f"{key} is an option of {', '.join(having)}, and the default objective depends on the data. Name "
                f"the objective too, as with --objective {having[0]}."
            )
    is_open = "label_smoothing" not in given
    return DEFAULT_OBJECTIVE | given | ({"name": Unchosen(DEFAULT_OBJECTIVE["name"])} if is_open else {})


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
    keys = Counter(dotted for key, value in content.items() for dotted in flattened(nested({key: value})))
    if twice := [key for key, count in keys.items() if count > 1]:
        raise InputError(f"{source} sets {twice[0]} twice, in its section and by a dotted or short key. Keep one.")
    settings = nested(content)
    spec = flattened(settings).get("model.spec")
    if ModelConfig(spec=str(spec)).names_a_file and "model.spec" not in flattened(changes):
        refuse_stored_code(source, spec, "name it with --model too (model= in Python)")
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
        _check_key(key.strip())
        settings[key.strip()] = parse_yaml(value, f"--set {assignment}", key=key.strip())
    return settings


def _check_key(key: str) -> None:
    """An objective's options are its class's, and are checked with the rest of the configuration."""
    section, _, name = key.partition(".")
    if section == "compare":
        return
    check_choice("setting", section, Config.model_fields)
    if name and isinstance(default := Config.model_fields[section].default, Settings):
        check_choice("setting", key, (f"{section}.{known}" for known in type(default).model_fields))


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in their full form: dotted keys and shorthands become sections, and empty sections go."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        section, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        elif section in _MAIN_KEYS and isinstance(value, str | PathLike):
            value = {_MAIN_KEYS[section]: str(value)}
        elif section in ("objective", "threat") and hasattr(value, "__dataclass_fields__"):
            raise InputError(f"A configuration holds names and numbers. Give your {section} beside it, as {section}=.")
        if isinstance(value, Mapping):
            earlier = result.get(section)
            value = {**(earlier if isinstance(earlier, dict) else {}), **value}
        if value is not None or section not in Config.model_fields:
            result[section] = value
    if isinstance(result.get("threat"), dict):
        result["threat"] = normalised(result["threat"])
    if isinstance(objective := result.get("objective"), dict) and is_own(objective.get("name")):
        objective["name"] = PurePath(objective["name"]).name  # the file is known by its content, wherever it lies
    return result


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
            common = _common() - {"attack_maximises"}
            earlier = {key: option for key, option in earlier.items() if key in common}
        result[section] = layered(earlier, value) if section == "threat" else {**earlier, **value}
    return result
