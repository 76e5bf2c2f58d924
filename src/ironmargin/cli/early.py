"""The mistakes that can be told before torch is imported, which takes seconds. The workflows check them again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import create_model

from ironmargin.config.settings import OBJECTIVE_NAMES, Config, is_own, nested
from ironmargin.config.threat import NoRadiusError
from ironmargin.data import locating
from ironmargin.errors import InputError, check_choice
from ironmargin.models import config
from ironmargin.settings import Settings, flattened, validated

_TORCH_FREE: dict[str, Any] = {
    name: (field.annotation, field) for name, field in Config.model_fields.items() if name != "objective"
}
_Sections = create_model("Config", __base__=Settings, **_TORCH_FREE)


def check_paths(typed: Mapping[str, Any], model: str | None = None) -> None:
    """`typed` holds the settings of the flags, with those of --set on top."""
    data, weights = map(flattened(nested(typed)).get, ("data.source", "model.weights"))
    with suppress(OSError):  # a path that cannot be looked at gets its own message from the reader
        if model and not weights and ":" not in model:  # otherwise it may name a network, and not a file
            if model.endswith(".onnx"):
                check_files(Path(model))
            config.check_exists(model)
        if weights and ":" not in str(weights):  # which would name an entry in the file
            check_files(Path(str(weights)))
        if data:
            locating.check_exists(str(data))


def check_files(*paths: Path | None) -> None:
    for path in filter(None, paths):
        with suppress(OSError):
            if not path.expanduser().exists():
                raise InputError(f"There is no file or folder {path}. Check the path.")


def check_sections(settings: Mapping[str, Any]) -> None:
    """Of the objective only the name, since its class alone knows its options."""
    name = flattened(nested(settings)).get("objective.name")
    if isinstance(name, str) and not is_own(name):
        check_choice("objective", name, OBJECTIVE_NAMES)
    validated(_Sections, {key: value for key, value in nested(settings).items() if key in _Sections.model_fields})


def check_radius(settings: Mapping[str, Any]) -> None:
    """For a new run, whose threat can come only from these settings or from a named data set."""
    source, threat = flattened(settings).get("data.source"), settings.get("threat", {})
    if source and threat.keys() <= {"norm"} and str(source).lower() not in locating.NAMED:
        raise NoRadiusError.of(Path(source).name, threat.get("norm") or "linf")
