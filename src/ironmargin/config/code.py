"""Joining a configuration with the objective and the threat that a call gives beside it."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ironmargin.config.objective import Given, load_objective, objective_settings, threat_of
from ironmargin.config.settings import flattened, merged, nested
from ironmargin.errors import InputError, IronmarginWarning
from ironmargin.objectives import Objective
from ironmargin.settings import parse_number, plain
from ironmargin.threats import Threat

NamedThreat = Threat | Sequence[str] | None


def with_code(
    settings: Mapping[str, Any], objective: Any, threat: Any
) -> tuple[dict[str, Any], Given | None, NamedThreat]:
    """The settings with those of both on top, and the two as `make_plan` takes them. It may run their files."""
    loaded = None if objective is None else load_objective(objective)
    named = one_threat(threat, [loaded])
    changes = objective_settings(loaded) if loaded else {}
    if isinstance(loaded, Objective):
        _warn_of_lost_settings(settings, changes)
    return with_threat(merged(settings, nested(changes)), named), loaded, named


def with_threat(settings: Mapping[str, Any], named: NamedThreat) -> dict[str, Any]:
    if isinstance(named, Threat):
        changes = {"threat.norm": named.name, "threat.eps": named.eps}
        _warn_of_lost_settings(settings, changes)
        return merged(settings, nested(changes | {"threat.record": named.to_dict(), "threat.bounds": "data"}))
    if not named or flattened(settings).get("threat.spec") == list(named):  # as after --threat
        return dict(settings)
    return merged(settings, nested({"threat.spec": list(named)}))


def one_threat(threat: Any, objectives: Sequence[Given | None]) -> NamedThreat:
    """The call's threat, which its objectives' instances must share."""
    named: Any = [threat] if isinstance(threat, str) else threat or None
    is_texts = isinstance(named, list | tuple) and all(isinstance(text, str) for text in named)
    if not (named is None or is_texts or isinstance(named, Threat)):
        raise InputError(f'The threat must be an instance or text, such as im.Linf(0.1) or "linf:0.1", not {threat!r}.')
    for own in filter(None, map(threat_of, objectives)):
        if named is not None and (is_texts or own.to_dict() != named.to_dict()):
            raise InputError(
                f"An objective has the threat {own}, and another is given too: {named}. Give one threat to all, or "
                "pass the objective's class in place of an instance."
            )
        named = own
    return named


def _warn_of_lost_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    given = {key: plain(value) for key, value in flattened(settings).items() if key in changes and value is not None}
    for key, value in given.items():
        with suppress(InputError):
            given[key] = parse_number(value) if isinstance(value, str) else value
    if lost := [f"{key} is {changes[key]}, not {value}" for key, value in given.items() if value != changes[key]]:
        warnings.warn(f"The instance overrides the configuration: {'; '.join(lost)}.", IronmarginWarning, stacklevel=4)
