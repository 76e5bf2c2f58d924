"""Which objectives a study lists, under which labels. Only a list that comes from the call may bring code."""

from collections.abc import Mapping
from typing import Any

from ironmargin.comparison.grids import Point, dotted
from ironmargin.config.objective import Given, load_objective, name_of, objective_settings
from ironmargin.config.settings import short_name
from ironmargin.errors import InputError
from ironmargin.runtime.user_code import names_code


def loaded(listed: Any, known: Mapping[str, Point]) -> tuple[Any, dict[str, Given]]:
    """A call's list, with its classes, instances and files replaced by names, and those by label.

    A label that the study's file `known`s keeps its settings there, unless they are another objective's.
    """
    if isinstance(listed, str):
        listed = listed.split(",")
    if not isinstance(listed, Mapping | list | tuple):
        return listed, {}
    pairs = list(listed.items()) if isinstance(listed, Mapping) else [_labelled(entry, known) for entry in listed]
    code: dict[str, Given] = {}
    entries: list[tuple[str | None, Any]] = []
    for label, entry in pairs:
        if names_code(entry) or not isinstance(entry, str | Mapping | int | float | None):
            objective = load_objective(entry)
            label = str(label or short_name(name_of(objective)))
            if code.setdefault(label, objective) is not objective:
                raise InputError(
                    f"The label {label!r} is given to two objectives. Rename one, as in LABEL=file.py:Name."
                )
            earlier = known.get(label, {})
            is_same = dotted(earlier).get("objective.name", name_of(objective)) == name_of(objective)
            entry = _flat(earlier if is_same else {}) | objective_settings(objective)
        elif isinstance(entry, str) and entry in known and isinstance(listed, Mapping):
            entry = {"objective.name": entry, **known[entry]}
        entries.append((label, entry))
    return (dict(entries) if isinstance(listed, Mapping) else entries), code


def _labelled(entry: Any, known: Mapping[str, Point]) -> tuple[str | None, Any]:
    if not isinstance(entry, str | int | float):
        return None, entry
    text = str(entry).strip()
    label, _, objective = ("", "", text) if text in known else text.rpartition("=")
    return label or None, objective


def _flat(section: Point) -> Point:
    grid = {"grid": section["grid"]} if "grid" in section else {}
    return dotted({key: value for key, value in section.items() if key != "grid"}) | grid


def sections(listed: Any, known: Mapping[str, Point], seed: Any, seeds: int) -> dict[str, dict[str, Any]]:
    """Each label's own settings, from a mapping or from names. A name may be a label in `known`, or LABEL=NAME."""
    found: dict[str, Any] = {}
    if isinstance(listed, Mapping):
        found = {str(label): section for label, section in listed.items()}
    elif isinstance(listed, str | list | tuple):
        entries = listed.split(",") if isinstance(listed, str) else listed
        pairs = [entry if isinstance(entry, tuple) else _labelled(str(entry), known) for entry in entries]
        for position, (label, entry) in enumerate(pairs):
            section = dict(entry) if isinstance(entry, Mapping) else {"objective.name": entry, **known.get(entry, {})}
            name = label or entry
            if repeats := pairs[:position].count((label, entry)):  # again under other seeds, to show the noise
                name = f"{name} ({repeats + 1})"
                section["seed"] = (seed if isinstance(seed, int) else 0) + repeats * seeds
            if name in found:
                raise InputError(f"The label {name!r} is given to two objectives. Rename one.")
            found[name] = section
    else:
        raise InputError(f"compare.objectives must list names, or map labels to settings, not {listed!r}.")
    for label, section in found.items():
        if not isinstance(section, Mapping | str | None):
            raise InputError(f"compare.objectives.{label} must be an objective's name, or settings, not {section!r}.")
        found[label] = {"objective": section} if isinstance(section, str) else dict(section or {})
    return found
