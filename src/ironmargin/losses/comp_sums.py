"""Comp-sum losses (Mao, Mohri and Zhong 2023), accurate for every τ and at extreme logits.

With k = 1 − τ and the surprise s = −log softmax_y, the loss is (e^(ks) − 1)/k.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ironmargin.errors import InputError
from ironmargin.losses.scores import at_label, check_labels, is_label, reduced, smoothed, two_sided
from ironmargin.losses.soft_labels import expected, takes_probabilities
from ironmargin.runtime.tasks import refuse_multi_label
from ironmargin.settings import check_number


def _from_surprise(surprise: Tensor, k: float) -> Tensor:
    if k == 0:
        return surprise
    exponent = k * surprise
    if abs(k) >= 0.1:
        return exponent.expm1() / k
    small = exponent.abs() < 1e-4  # where k·s could underflow although s does not
    near = exponent.masked_fill(~small, 0)
    return torch.where(small, surprise * (1 + near / 2 * (1 + near / 3)), exponent.expm1() / k)


def _surprise(logits: Tensor, y: Tensor) -> Tensor:
    # Through the rivals' sum, since 1 + that sum rounds to 1 when y leads by far.
    rivals = (logits - at_label(logits, y)).scatter(1, y.long().unsqueeze(1), -math.inf).logsumexp(1)
    return nn.functional.softplus(rivals, threshold=40)  # beyond which even float64 gives `rivals` itself


def _capped(surprise: Tensor, k: float, limit: float) -> Tensor:
    if limit == math.inf:
        return _from_surprise(surprise, k)
    return _from_surprise(surprise.clamp_max(limit), k).add((surprise - limit).relu(), alpha=math.exp(k * limit))


class _CompSum(torch.autograd.Function):
    """The gradient is written out, as exp(ks + log p_j): its two factors can overflow and underflow separately."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, y: Tensor, k: float, limit: float) -> Tensor:
        return _capped(_surprise(logits, y), k, limit)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        logits, y, ctx.k, ctx.limit = inputs
        ctx.save_for_backward(logits, y)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, y = ctx.saved_tensors
        label = y.long().unsqueeze(1)
        exponent = logits.log_softmax(1)
        if ctx.k != 0:
            exponent = exponent.sub(at_label(exponent, y).clamp_min(-ctx.limit), alpha=ctx.k)
        slopes = exponent.scatter(1, label, -math.inf).exp()
        return upstream.unsqueeze(1) * slopes.scatter(1, label, -slopes.sum(1, keepdim=True)), None, None, None


def each_comp_sum(logits: Tensor, y: Tensor, *, tau: float, exponent_cap: float = math.inf) -> Tensor:
    """Each example's loss, [B], unchecked. It continues linearly in s once (1 − τ)·s passes `exponent_cap`.

    y holds class indices, [B], or a weight for each label, [B, n].
    """
    k, limit = 1 - tau, exponent_cap / (1 - tau) if tau < 1 else math.inf
    if not y.is_floating_point():
        return _CompSum.apply(logits, y, k, limit)
    # Only the leading class can have a surprise so small that log_softmax rounds it away.
    top = logits.argmax(1)
    others = expected(y.masked_fill(is_label(logits, top), 0), -logits.log_softmax(1), lambda s: _capped(s, k, limit))
    return others + at_label(y, top).squeeze(1) * _CompSum.apply(logits, top, k, limit)


def phi_tau(u: Tensor, *, tau: float) -> Tensor:
    """The outer function of the comp-sum losses.

        Φ^τ(u) = ((1 + u)^(1−τ) − 1)/(1 − τ),  and log(1 + u) at τ = 1

    Args:
        u: Values of at least 0, of any shape.
        tau: The exponent τ ≥ 0.

    Returns:
        Φ^τ(u), shaped like u.

    Example:
        >>> im.losses.phi_tau(torch.tensor([0.0, 1.0, 3.0]), tau=2)
        tensor([0.0000, 0.5000, 0.7500])
    """
    check_number("tau", tau, at_least=0)
    return _from_surprise(u.log1p(), 1 - tau)


@takes_probabilities
def comp_sum(
    logits: Tensor,
    y: Tensor,
    *,
    tau: float = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The comp-sum loss (Mao, Mohri and Zhong 2023), a family that contains the cross-entropy.

        Φ^τ(Σ_{j≠y} exp(h_j − h_y)),  with Φ^τ(u) = ((1 + u)^(1−τ) − 1)/(1 − τ)

    τ = 0 is the sum-exponential loss, 1 cross-entropy, 1 to 2 generalised cross-entropy with q = τ − 1, and 2 the mean
    absolute error. For τ < 1 the loss grows exponentially, and is infinite where its true value overflows. Shapes and
    options are those of `torch.nn.functional.cross_entropy`.

    Args:
        logits: The scores h: [n], [B, n] or [B, n, ...]. [B, 1] is one logit for two classes.
        y: Class indices, [], [B] or [B, ...]; or class probabilities, shaped like the logits.
        tau: The exponent τ ≥ 0.
        weight: A weight for each class, [n].
        ignore_index: A class index whose examples are left out.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each label's probability that is spread over all classes.

    Returns:
        One number, or with `reduction="none"` the logits' shape without its classes. Half precision gives float32.

    Example:
        >>> logits, y = torch.tensor([[1.0, 1.0]]), torch.tensor([0])
        >>> im.losses.comp_sum(logits, y, tau=1), im.losses.comp_sum(logits, y, tau=2)
        (tensor(0.6931), tensor(0.5000))
    """
    check_number("tau", tau, at_least=0)
    check_number("label_smoothing", label_smoothing, at_least=0, at_most=1)
    class_axis = min(1, logits.ndim - 1)
    shape = logits.shape[:class_axis] + logits.shape[class_axis + 1 :]
    soft = y.is_floating_point()
    if logits.ndim == 0 or y.shape != (logits.shape if soft else shape):
        if y.shape == logits.shape:
            refuse_multi_label(y)
        raise InputError(
            f"Logits of shape {list(logits.shape)} need integer labels of shape {list(shape)}, or class probabilities "
            f"of their own shape, not {y.dtype} of shape {list(y.shape)}. Classes go in the second dimension."
        )
    scores = two_sided(logits.movedim(class_axis, -1).reshape(-1, logits.shape[class_axis]))
    if weight is not None and weight.shape != scores.shape[1:]:
        raise InputError(f"weight needs one value for each of {scores.shape[1]} classes, not {list(weight.shape)}.")

    if soft:
        labels = y.movedim(class_axis, -1).reshape(-1, y.shape[class_axis])
        counted = torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    else:
        counted = y.reshape(-1).long() != ignore_index
        labels = y.reshape(-1).long() * counted
        scores = scores.masked_fill(~counted.unsqueeze(1), 0)
    check_labels(labels, scores, values=scores.device.type == "cpu")

    targets = smoothed(labels, scores, label_smoothing)
    if weight is None:
        losses = each_comp_sum(scores, targets, tau=tau) * counted
    elif targets.is_floating_point():
        losses = each_comp_sum(scores, targets * weight, tau=tau) * counted
    else:
        losses = each_comp_sum(scores, targets, tau=tau) * weight[targets] * counted
    if reduction == "mean":
        return losses.sum() / (counted if weight is None or soft else weight[labels] * counted).sum()
    return reduced(losses.view(shape), reduction)


class CompSumLoss(nn.Module):
    """`losses.comp_sum` as a module, to stand in for `torch.nn.CrossEntropyLoss`.

        Φ^τ(Σ_{j≠y} exp(h_j − h_y)),  which is the cross-entropy at τ = 1

    Args:
        tau: The exponent τ ≥ 0.
        weight: A weight for each class, [n].
        ignore_index: A class index whose examples are left out.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each label's probability that is spread over all classes.

    Returns:
        From `criterion(logits, y)`, with logits [B, n, ...] and y [B, ...] or [B, n, ...], the loss.

    Example:
        >>> criterion = im.CompSumLoss(tau=1.5)
        >>> criterion(model(x), y).backward()
    """

    weight: Tensor | None

    def __init__(
        self,
        *,
        tau: float = 1.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_number("tau", tau, at_least=0)
        self.register_buffer("weight", weight)
        self.tau, self.ignore_index, self.reduction = tau, ignore_index, reduction
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, y: Tensor) -> Tensor:
        return comp_sum(
            logits,
            y,
            tau=self.tau,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )

    def extra_repr(self) -> str:
        return f"tau={self.tau:g}"
