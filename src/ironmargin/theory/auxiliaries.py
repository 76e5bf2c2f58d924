"""The auxiliary functions Φ of the smooth adversarial losses, as functions of t/ρ."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ironmargin.errors import check_choice
from ironmargin.theory import domain
from ironmargin.theory.domain import Array

Function: TypeAlias = Callable[[Array], Array]

AUXILIARIES: dict[str, Function] = {
    "margin": lambda t: np.clip(1 - t, 0, 1),
    "logistic": lambda t: np.logaddexp(0, -t) / np.log(2),
    "exponential": lambda t: np.exp(-t),
}
CONVEX = ("exponential", "logistic")


def auxiliary_function(auxiliary: str | Function) -> Function:
    """A named auxiliary, or the ramp that falls along a given function on [0, 1] and is constant outside it."""
    if callable(auxiliary):
        values = np.asarray(auxiliary(np.linspace(0, 1, 1001)))
        domain.assume(np.isclose(values[0], 1), "A ramp Ψ must start at Ψ(0) = 1", "Ψ(0)", values[0])
        domain.assume(np.isclose(values[-1], 0), "A ramp Ψ must end at Ψ(1) = 0", "Ψ(1)", values[-1])
        domain.assume(np.diff(values) <= 1e-12, "A ramp Ψ must be non-increasing", "one rise", np.diff(values))
        return lambda t: np.maximum(auxiliary(np.clip(t, 0, 1)), 0)
    check_choice("auxiliary", auxiliary, AUXILIARIES)
    return AUXILIARIES[auxiliary]
