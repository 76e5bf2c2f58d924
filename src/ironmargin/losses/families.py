"""The max, sum, constrained and general comp-sum families, and the 0/1 loss.

Each takes logits [B, n] (or one logit, [B]) and labels [B], or class probabilities [B, n] for the probability-weighted
mean over labels. `reduction` is "mean", "sum", or "none" for [B]. `auxiliary` and `rho` are as in `losses.auxiliary`.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ironmargin.losses import auxiliaries
from ironmargin.losses.auxiliaries import Auxiliary
from ironmargin.losses.scores import centred, check_labels, differences, of_margin, reduced, sum_over_rivals, two_sided
from ironmargin.losses.soft_labels import over_labels, takes_probabilities


def _applied(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, y: Tensor, reduction: str) -> Tensor:
    """`loss(scores, y)` takes class indices and probabilities alike."""
    scores = two_sided(logits)
    check_labels(y, scores, values=scores.device.type == "cpu")
    return reduced(loss(scores, y), reduction)


def _over_differences(loss: Callable[[Tensor], Tensor], scores: Tensor, y: Tensor) -> Tensor:
    # Every label has differences of its own, so probabilities have no short cut.
    return over_labels(lambda h, label: loss(differences(h, label)), y, scores)


@takes_probabilities
def max_loss(
    logits: Tensor, y: Tensor, *, auxiliary: str | Auxiliary = "logistic", rho: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """Φ(h_y − max_{j≠y} h_j), after Crammer and Singer (2001). Shapes: logits [B, n], y [B]."""
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(partial(of_margin, phi), logits, y, reduction)


def sum_loss(
    logits: Tensor, y: Tensor, *, auxiliary: str | Auxiliary = "logistic", rho: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """Σ_{j≠y} Φ(h_y − h_j), after Weston and Watkins (1998). Shapes: logits [B, n], y [B]."""
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(partial(_over_differences, lambda deltas: phi(deltas).sum(1)), logits, y, reduction)


@takes_probabilities
def constrained_loss(
    logits: Tensor, y: Tensor, *, auxiliary: str | Auxiliary = "logistic", rho: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """Σ_{j≠y} Φ(−h_j) on logits centred to sum to zero, after Lee et al. (2004). Shapes: logits [B, n], y [B]."""
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(lambda h, labels: sum_over_rivals(phi, -centred(h), labels), logits, y, reduction)


def general_comp_sum(
    logits: Tensor, y: Tensor, *, outer: Auxiliary, inner: Auxiliary, reduction: str = "mean"
) -> Tensor:
    """Φ₁(Σ_{j≠y} Φ₂(h_y − h_j)), with Φ₁ = outer and Φ₂ = inner (Mao et al. 2023). Shapes: logits [B, n], y [B].

    For Φ₁ = Φ^τ and the exponential Φ₂, `comp_sum` is the same loss in a form that does not overflow early.
    """
    return _applied(partial(_over_differences, lambda deltas: outer(inner(deltas).sum(1))), logits, y, reduction)


@takes_probabilities
def zero_one(logits: Tensor, y: Tensor, *, reduction: str = "mean") -> Tensor:
    """1 unless h_y > h_j for every j ≠ y, so a tie or NaN is an error. Shapes: logits [B, n], y [B].

    Its supremum over a threat is the adversarial 0/1 loss.
    """
    return _applied(partial(of_margin, lambda m: (~(m > 0)).to(m.dtype)), logits, y, reduction)
