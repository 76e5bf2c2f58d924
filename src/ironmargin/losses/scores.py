"""Scores and labels: the pieces that every loss is made of."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ironmargin.errors import InputError, check_choice
from ironmargin.losses.soft_labels import expected, takes_probabilities
from ironmargin.runtime.outputs import logits_of
from ironmargin.runtime.tasks import refuse_multi_label


def two_sided(logits: Tensor) -> Tensor:
    """[B, n] in float32 or wider. One logit h, [B] or [B, 1], becomes (−h/2, h/2), whose margin is ±h."""
    return logits_of(logits)


def is_label(scores: Tensor, y: Tensor) -> Tensor:
    """[B, n] of bool: true at each example's label."""
    return torch.arange(scores.shape[1], device=scores.device) == y.unsqueeze(1)


def at_label(scores: Tensor, y: Tensor) -> Tensor:
    """h_y, [B, 1]."""
    return scores.gather(1, y.long().unsqueeze(1))


def rivals(scores: Tensor, y: Tensor) -> Tensor:
    """The scores without entry y, [B, n − 1]."""
    positions = torch.arange(scores.shape[1] - 1, device=scores.device)
    return scores.gather(1, positions + (positions >= y.unsqueeze(1)))


def differences(scores: Tensor, y: Tensor) -> Tensor:
    """Δ_j = h_y − h_j for j ≠ y, [B, n − 1]."""
    return at_label(scores, y) - rivals(scores, y)


def centred(scores: Tensor) -> Tensor:
    """The scores shifted to sum to zero, [B, n]."""
    return scores - scores.mean(1, keepdim=True)


@takes_probabilities
def margin(logits: Tensor, y: Tensor) -> Tensor:
    """How far the label's score leads the best of the others. The model is right where this is above 0.

        m = h_y − max_{j≠y} h_j

    Args:
        logits: The scores h, [B, n], or one logit for two classes, [B].
        y: Class indices, [B], or class probabilities, [B, n], which give the weighted mean over the labels.

    Returns:
        The margins, [B].

    Example:
        >>> im.losses.margin(torch.tensor([[2.0, 1.5, 0.0], [2.0, 1.5, 0.0]]), torch.tensor([0, 2]))
        tensor([ 0.5000, -2.0000])
    """
    scores = two_sided(logits)
    if y.is_floating_point() and y.ndim == 2:
        return expected(y, margins(scores))
    return at_label(scores, y).squeeze(1) - scores.masked_fill(is_label(scores, y), -math.inf).max(1).values


def margins(scores: Tensor) -> Tensor:
    """The margin that each class would have as the label, [B, n]."""
    best = scores.topk(2, dim=1)
    return scores - torch.where(is_label(scores, best.indices[:, 0]), best.values[:, 1:], best.values[:, :1])


def of_margin(function: Callable[[Tensor], Tensor], scores: Tensor, y: Tensor) -> Tensor:
    """An elementwise function of the margin, [B], for class indices or probabilities."""
    return expected(y, margins(scores), function) if y.is_floating_point() else function(margin(scores, y))


def sum_over_rivals(function: Callable[[Tensor], Tensor], values: Tensor, y: Tensor) -> Tensor:
    """Σ_{j≠y} function(values_j), [B], for class indices or probabilities."""
    if y.is_floating_point():
        return expected(y.sum(1, keepdim=True) - y, values, function)
    return function(rivals(values, y)).sum(1)


def probabilities(y: Tensor, scores: Tensor) -> Tensor:
    """Class indices or probabilities as probabilities, [B, n]."""
    return y if y.is_floating_point() else is_label(scores, y).to(scores.dtype)


def smoothed(y: Tensor, scores: Tensor, amount: float) -> Tensor:
    """The labels with a share `amount` of their probability spread evenly over the classes."""
    if amount == 0:
        return y
    return probabilities(y, scores) * (1 - amount) + amount / scores.shape[1]


def check_labels(y: Tensor, scores: Tensor, *, values: bool) -> None:
    """Refuse labels that do not fit scores [B, n]. Reading their `values` makes an accelerator's host wait."""
    batch, n = scores.shape
    if not isinstance(y, Tensor) or y.shape != ((batch, n) if y.is_floating_point() else (batch,)):
        if isinstance(y, Tensor):
            refuse_multi_label(y)
        seen = f"{y.dtype} of shape {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise InputError(
            f"Labels must be a tensor of integer class indices of shape [{batch}], or of class probabilities of shape "
            f"[{batch}, {n}], not {seen}. For indices, try y.long().flatten()."
        )
    if not values:
        return
    if y.is_floating_point():
        if not torch.compiler.is_compiling() and bool(((y < 0).any(1) | ~((y.sum(1) - 1).abs() < 0.01)).any()):
            refuse_multi_label(y)
            raise InputError(
                "Class probabilities must be at least 0 and sum to 1 in each row. For logits, take softmax."
            )
        return
    try:
        torch.empty(n, device="cpu").gather(
            0, y.long().cpu()
        )  # a comparison would stop vmap and split a compiled graph
    except RuntimeError:
        raise InputError(
            f"Labels range from {int(y.min())} to {int(y.max())}, but the model has {n} classes. "
            f"Number them from 0 to {n - 1}, or give the model one output for each class."
        ) from None


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The "mean", the "sum", or with "none" each example's loss."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
