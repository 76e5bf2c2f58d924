"""How far the attacker can move each column of a table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ironmargin.data.labels import listed
from ironmargin.data.source import Request, Source
from ironmargin.data.split import Split
from ironmargin.data.summary import moments
from ironmargin.data.tables.cells import find_columns
from ironmargin.errors import InputError

# Beyond this ratio of mean to deviation, float32 has only about a hundred steps in one deviation.
_COARSE = 1e5


def describe_reach(source: Source, request: Request, training: Callable[[], Split]) -> tuple[dict[str, Any], Tensor]:
    """The table's entries in the recorded preprocessing, and the threat's scale [columns].

    The scale is each column's standard deviation in training, and 0 where it is constant or immutable.
    """
    config, recorded, columns = request.config, request.recorded, source.columns
    assert columns is not None
    marked = find_columns(source.name, columns, config.immutable, "--immutable")
    marked |= set(recorded.get("immutable", ()))
    immutable = [name for name in columns if name in marked]
    deviations = recorded.get("deviations")
    if deviations is None:
        means, deviations = (moment.tolist() for moment in moments(training(), per_channel=True))
        spreads = zip(columns, means, deviations, strict=True)
        if coarse := [name for name, mean, deviation in spreads if 0 < _COARSE * deviation < abs(mean)]:
            request.warn(f"{listed(coarse)} varies too little beside its size for float32. Subtract its mean first.")

    scale = torch.tensor([0.0 if name in marked else value for name, value in zip(columns, deviations, strict=True)])
    if not scale.any():
        raise InputError(f"Every column of {source.name} is constant or immutable, so an attacker can move nothing.")
    # Someone else's model was trained on rows that we may never see.
    measured_on = "the training rows" if request.for_training or "deviations" in recorded else f"rows of {source.name}"
    request.note(f"The radius is in standard deviations of each column, as measured on {measured_on}.")
    if immutable:
        request.note(f"Beyond the attacker's reach: {listed(immutable)}.")
    if constant := [name for name, value in zip(columns, deviations, strict=True) if value == 0]:
        request.note(f"Constant, and so beyond the attacker's reach: {listed(constant)}.")

    record = {"label": source.label, "columns": columns, "deviations": deviations, "immutable": immutable}
    options = {
        "encoding": config.encoding,
        "decimal": config.decimal,
        "notation": source.notation,
        "width": source.width,
    }
    return record | {key: value for key, value in options.items() if value}, scale
