"""Training objectives: small frozen values that turn a model and a batch into a loss."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ironmargin.errors import check_choice
from ironmargin.objectives.base import Objective, Terms
from ironmargin.objectives.context import Context
from ironmargin.objectives.regularised import MART, SCORE, TRADES
from ironmargin.objectives.smooth import PSAL, AdvCompSum
from ironmargin.objectives.standard import Standard
from ironmargin.objectives.supremum import AdversarialTraining
from ironmargin.threats import Threat

__all__ = [
    "MART",
    "OBJECTIVES",
    "PSAL",
    "SCORE",
    "TRADES",
    "AdvCompSum",
    "AdversarialTraining",
    "Context",
    "Objective",
    "Standard",
    "Terms",
    "make_objective",
    "option_names",
]

OBJECTIVES: dict[str, type[Objective]] = {
    "adv-comp-sum": AdvCompSum,
    "psal": PSAL,
    "trades": TRADES,
    "pgd-at": AdversarialTraining,
    "mart": MART,
    "score": SCORE,
    "standard": Standard,
}


def option_names(name: str) -> list[str]:
    """The options that a configuration can give the named objective."""
    check_choice("objective", name, OBJECTIVES)
    return [field.name for field in fields(OBJECTIVES[name]) if field.name not in ("threat", "loss")]


def make_objective(section: Mapping[str, Any], threat: Threat) -> Objective:
    """The objective that a configuration's `objective` section describes: its `name`, and its options."""
    options = dict(section)
    name = options.pop("name")
    known = option_names(name)
    for key in options:
        check_choice(f"option of {name}", key, known)
    return OBJECTIVES[name](threat, **options)
