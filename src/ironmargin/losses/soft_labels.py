"""Class probabilities as labels. A loss is then its mean over the labels, weighted by their probabilities."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ironmargin.errors import IronmarginWarning

Loss = TypeVar("Loss", bound=Callable[..., Tensor])

_FEW_CLASSES = 32  # up to here, trying every label is cheaper than making the host wait to learn which ones occur
_SCORES_AT_ONCE = 2**24
_SLOW_SCORES_PER_EXAMPLE = 500**2


def takes_probabilities(loss: Loss) -> Loss:
    """Mark a loss that works out its own mean over labels, so that `over_labels` hands it the probabilities.

    A method that overrides a marked one is unmarked, and gets class indices.
    """
    loss.takes_probabilities = True  # type: ignore[attr-defined]
    return loss


def expected(y: Tensor, values: Tensor, function: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
    """Σ_j y_j · function(values_j), for probabilities and values [B, n] → [B]."""
    # Labels of weight 0 get a harmless value, since their loss may be infinite.
    return (function(values.masked_fill(y == 0, 0)) * y).sum(1)


def over_labels(loss: Callable[..., Tensor], y: Tensor, *scores: Tensor) -> Tensor:
    """loss(*scores, y) for class indices y, [B]; for class probabilities, [B, n], its weighted mean over the labels.

    Unless the loss `takes_probabilities`, it runs once for each label that has any: twice under CutMix, and n times
    under label smoothing.
    """
    if not y.is_floating_point() or getattr(loss, "takes_probabilities", False):
        return loss(*scores, y)
    weights, labels = occurring(y)
    step = max(1, _SCORES_AT_ONCE // max(1, y.numel()))
    if labels.shape[1] <= step:
        return _weighted(loss, weights, labels, *scores)
    # Each piece is computed again in the backward pass, so that only one is ever in memory.
    pieces = zip(weights.split(step, 1), labels.split(step, 1), strict=True)
    return sum((checkpoint(_weighted, loss, *piece, *scores, use_reentrant=False) for piece in pieces), y.new_zeros(()))


def occurring(y: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and labels, [B, K], that a loss must be worked out for, from probabilities [B, n]."""
    batch, n = y.shape
    if n <= _FEW_CLASSES or not batch or torch.compiler.is_compiling():
        return y, torch.arange(n, device=y.device).expand(batch, n)
    count = max(1, int(y.count_nonzero(1).max()))
    if count * n >= _SLOW_SCORES_PER_EXAMPLE:
        warnings.warn(
            f"The labels spread their probability over many of the {n:,} classes, as label smoothing does, and this "
            "loss must be worked out once for each of them. That is slow. Leave label smoothing out, or use a loss "
            "with no such cost, such as cross-entropy, TRADES or ADV-COMP-SUM.",
            IronmarginWarning,
            stacklevel=1,
        )
    weights, labels = y.topk(count, dim=1, sorted=False)
    return weights, labels


def _weighted(loss: Callable[..., Tensor], weights: Tensor, labels: Tensor, *scores: Tensor) -> Tensor:
    """Σ_k weights_k · loss(*scores, labels_k), for weights and labels [B, K] → [B]."""
    absent = (weights == 0).reshape(-1, 1)
    repeated = [each.repeat_interleave(labels.shape[1], 0).masked_fill(absent, 0) for each in scores]
    return (loss(*repeated, labels.flatten()).view(labels.shape) * weights).sum(1)
