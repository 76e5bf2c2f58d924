"""The max, sum, constrained and general comp-sum families, and the 0/1 loss."""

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
    """The loss of the strongest rival class, after Crammer and Singer (2001).

        Φ(h_y − max_{j≠y} h_j)

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.
        auxiliary: The shape of Φ: "logistic", "margin", "exponential" or a function, as `auxiliary` takes it.
        rho: The scale of its argument: Φ(t) = shape(t/ρ).
        reduction: "mean", "sum" or "none".

    Returns:
        The loss: one number, or [B] with `reduction="none"`.

    Example:
        >>> logits, y = torch.tensor([[2.0, 1.5, 1.5]]), torch.tensor([0])
        >>> im.losses.max_loss(logits, y, auxiliary="margin")
        tensor(0.5000)
    """
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(partial(of_margin, phi), logits, y, reduction)


def sum_loss(
    logits: Tensor, y: Tensor, *, auxiliary: str | Auxiliary = "logistic", rho: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """The sum of a loss for each rival class, after Weston and Watkins (1998).

        Σ_{j≠y} Φ(h_y − h_j)

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.
        auxiliary: The shape of Φ: "logistic", "margin", "exponential" or a function, as `auxiliary` takes it.
        rho: The scale of its argument: Φ(t) = shape(t/ρ).
        reduction: "mean", "sum" or "none".

    Returns:
        The loss: one number, or [B] with `reduction="none"`.

    Example:
        >>> logits, y = torch.tensor([[2.0, 1.5, 1.5]]), torch.tensor([0])
        >>> im.losses.sum_loss(logits, y, auxiliary="margin")
        tensor(1.)
    """
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(partial(_over_differences, lambda deltas: phi(deltas).sum(1)), logits, y, reduction)


@takes_probabilities
def constrained_loss(
    logits: Tensor, y: Tensor, *, auxiliary: str | Auxiliary = "logistic", rho: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """A loss on each rival's own score, after Lee et al. (2004).

        Σ_{j≠y} Φ(−h_j),  with h centred to sum to zero

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.
        auxiliary: The shape of Φ: "logistic", "margin", "exponential" or a function, as `auxiliary` takes it.
        rho: The scale of its argument: Φ(t) = shape(t/ρ).
        reduction: "mean", "sum" or "none".

    Returns:
        The loss: one number, or [B] with `reduction="none"`.

    Example:
        >>> logits, y = torch.tensor([[2.0, 1.5, 1.5]]), torch.tensor([0])
        >>> im.losses.constrained_loss(logits, y, auxiliary="margin")
        tensor(1.6667)
    """
    phi = auxiliaries.auxiliary(auxiliary, rho=rho)
    return _applied(lambda h, labels: sum_over_rivals(phi, -centred(h), labels), logits, y, reduction)


def general_comp_sum(
    logits: Tensor, y: Tensor, *, outer: Auxiliary, inner: Auxiliary, reduction: str = "mean"
) -> Tensor:
    """One function of the sum of another over the rival classes (Mao, Mohri and Zhong 2023).

        outer(Σ_{j≠y} inner(h_y − h_j))

    With Φ^τ outside and the exponential inside, `comp_sum` is the same loss in a form that does not overflow early.

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.
        outer, inner: Elementwise functions of a tensor.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss: one number, or [B] with `reduction="none"`.

    Example:
        >>> logits, y = torch.tensor([[2.0, 1.5, 1.5]]), torch.tensor([0])
        >>> im.losses.general_comp_sum(logits, y, outer=torch.log1p, inner=lambda lead: (-lead).exp())  # cross-entropy
        tensor(0.7944)
    """
    return _applied(partial(_over_differences, lambda deltas: outer(inner(deltas).sum(1))), logits, y, reduction)


@takes_probabilities
def zero_one(logits: Tensor, y: Tensor, *, reduction: str = "mean") -> Tensor:
    """The classification error. A tie or a NaN counts as an error.

        0 if h_y > h_j for every j ≠ y, and otherwise 1

    Its supremum over a threat is the adversarial 0/1 loss.

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss: one number, or [B] with `reduction="none"`.

    Example:
        >>> logits, y = torch.tensor([[2.0, 1.5, 1.5]]), torch.tensor([0])
        >>> im.losses.zero_one(logits, y)
        tensor(0.)
    """
    return _applied(partial(of_margin, lambda m: (~(m > 0)).to(m.dtype)), logits, y, reduction)
