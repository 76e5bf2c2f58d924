"""Auxiliary functions Φ: non-increasing upper bounds on the step function 1[t ≤ 0]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ironmargin.errors import InputError, check_choice
from ironmargin.settings import check_number

Auxiliary = Callable[[Tensor], Tensor]

# In training, a loss that grows exponentially continues along its tangent from the point where its slope is e^20.
EXPONENT_CAP = 20.0

AUXILIARIES: dict[str, Auxiliary] = {
    "margin": lambda u: (1 - u).clamp(0, 1),
    "logistic": lambda u: -torch.nn.functional.logsigmoid(u) / math.log(2),
    "exponential": lambda u: (-u).exp(),
}


def auxiliary(shape: str | Auxiliary, *, rho: float = 1.0) -> Auxiliary:
    """A falling function Φ(t) = shape(t/ρ), which turns a label's lead t over a rival into a loss.

        "margin":       clamp(1 − u, 0, 1)
        "logistic":     log₂(1 + e^(−u))
        "exponential":  e^(−u)

    Args:
        shape: One of the three names, or any function of u, such as one from `ramp`.
        rho: The scale ρ of the lead.

    Returns:
        Φ, which works elementwise on a tensor of any shape.

    Example:
        >>> im.losses.auxiliary("margin", rho=2)(torch.tensor([-1.0, 1.0, 3.0]))
        tensor([1.0000, 0.5000, 0.0000])
    """
    check_number("rho", rho, above=0)
    if not callable(shape):
        check_choice("auxiliary", shape, AUXILIARIES)
    function = shape if callable(shape) else AUXILIARIES[shape]
    return lambda t: function(t / rho)


def ramp(shape: Auxiliary) -> Auxiliary:
    """An auxiliary function of your own that falls from 1 to 0: Ψ(u) = shape(clamp(u, 0, 1)).

    Given as an auxiliary with a `rho`, it is Ψ_ρ of Awasthi et al. (2023).

    Args:
        shape: A Lipschitz function that never rises, with shape(0) = 1 and shape(1) = 0.

    Returns:
        Ψ, which works elementwise on a tensor of any shape.

    Example:
        >>> im.losses.ramp(lambda u: (1 - u) ** 2)(torch.tensor([-1.0, 0.5, 3.0]))
        tensor([1.0000, 0.2500, 0.0000])
    """
    values = shape(torch.linspace(0, 1, 257, dtype=torch.float64))
    if not (abs(values[0] - 1) < 1e-9 and abs(values[-1]) < 1e-9 and bool((values.diff() <= 1e-12).all())):
        raise InputError(
            f"A ramp must fall from 1 at 0 to 0 at 1 and never rise; this one goes from {values[0]:g} to "
            f"{values[-1]:g}. Write it as a function of t/ρ, such as lambda u: (1 - u) ** 2."
        )
    return lambda u: shape(u.clamp(0, 1))


def capped_exponential(u: Tensor) -> Tensor:
    """e^(−u), continued linearly past the cap so that it stays finite."""
    return (-u).clamp_max(EXPONENT_CAP).exp() * (1 + (-u - EXPONENT_CAP).relu())
