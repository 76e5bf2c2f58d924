"""The learning bound of comp-sum Theorem 3, and the Rademacher complexity of linear classes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ironmargin.errors import InputError
from ironmargin.theory import domain
from ironmargin.theory.domain import Values
from ironmargin.theory.risks import cross_entropies
from ironmargin.theory.transforms import phi_of_log, zero_one_bound

ASCENT_STEPS = 40


class Complexity(NamedTuple):
    """What Theorem 3 needs to know of a class: bounds on its losses' Rademacher complexity and on the loss."""

    rademacher: Values
    loss_bound: float


def learning_bound(
    rademacher: ArrayLike,
    loss_bound: float | None = None,
    *,
    examples: ArrayLike,
    tau: float,
    n_classes: int,
    delta: float = 0.05,
    gap: ArrayLike = 0,
    zero_one_gap: ArrayLike = 0,
) -> Values:
    """The excess error of the model that minimises a comp-sum loss on a sample (comp-sum Theorem 3).

    With probability 1 − δ, that excess is at most

        Γ_τ(gap + 4 rademacher + 2 loss_bound √(log(2/δ)/(2m))) − zero_one_gap

    For τ ≤ 1 only a class with bounded scores has a bounded loss, and such a class is not complete: pass its
    approximation error as `gap`, and read the result as the excess over the Bayes error.

    Args:
        rademacher: The Rademacher complexity of the class's losses, such as `linear_complexity` gives.
        loss_bound: The largest value of the loss. For τ > 1 the default is its supremum, 1/(τ−1).
        examples: The size m of the training sample.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.
        delta: The probability δ with which the bound may fail.
        gap: The loss's minimizability gap.
        zero_one_gap: The error's minimizability gap.

    Returns:
        The bound, in the common shape of `rademacher`, `examples` and the gaps.

    Example:
        >>> round(im.theory.learning_bound(0.001, examples=1_000_000, tau=2, n_classes=10), 3)
        0.067
    """
    tau = domain.check_tau(tau)
    if loss_bound is None:
        if tau <= 1:
            raise InputError(
                f"Theorem 3 assumes a bounded loss, and at τ = {tau:g} the loss of a complete class is unbounded. "
                "Use τ > 1, or bound the scores and pass loss_bound (linear_complexity gives one)."
            )
        loss_bound = 1 / (tau - 1)
    bound = domain.non_negative(loss_bound, "loss_bound", "Theorem 3 assumes a bounded loss: the bound")
    domain.assume(0 < delta < 1, "Theorem 3 assumes a failure probability δ between 0 and 1", "delta", delta)
    deviation = bound * np.sqrt(np.log(2 / delta) / (2 * domain.whole(examples, "examples", least=1)))
    excess = 4 * domain.non_negative(rademacher, "rademacher", "A Rademacher complexity") + 2 * deviation
    return zero_one_bound(excess, tau=tau, n_classes=n_classes, gap=gap, zero_one_gap=zero_one_gap)


def linear_complexity(
    *, weight_norm: float, input_norm: float, examples: ArrayLike, tau: float, n_classes: int
) -> Complexity:
    """What `learning_bound` needs to know of the linear models x ↦ Wx. For a bias, append a constant feature.

        rademacher = √2 L · weight_norm · input_norm · √(n/m)

    This is by vector contraction, where L is the largest ℓ₂ norm of the loss's gradient in the scores.

    Args:
        weight_norm: The largest Frobenius norm of W.
        input_norm: The largest ℓ₂ norm of an input.
        examples: The size m of the training sample.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.

    Returns:
        The named tuple (rademacher, loss_bound). The first is shaped like `examples`.

    Example:
        >>> found = im.theory.linear_complexity(weight_norm=1, input_norm=1, examples=10_000, tau=2, n_classes=4)
        >>> round(found.rademacher, 3), round(found.loss_bound, 3)
        (0.01, 0.925)
    """
    tau, n = domain.check_tau(tau), domain.check_classes(n_classes)
    reach = domain.positive(weight_norm, "weight_norm", "A norm") * domain.positive(input_norm, "input_norm", "A norm")
    # No two scores differ by more than √2 · reach, which bounds the cross-entropy s = −log q of the true label.
    worst = np.logaddexp(0, np.log(n - 1) + np.sqrt(2) * reach)
    # The gradient's norm is at most √2 (1 − q) q^(τ−1), which peaks at q = (τ−1)/τ.
    steepest = min(worst, np.log(tau / (tau - 1))) if tau > 1 else worst
    with np.errstate(over="ignore"):
        lipschitz = -np.sqrt(2) * np.expm1(-steepest) * np.exp((1 - tau) * steepest)
    rademacher = np.sqrt(2) * lipschitz * reach * np.sqrt(n / domain.whole(examples, "examples", least=1))
    return Complexity(domain.unwrap(rademacher), float(phi_of_log(worst, tau)))


def estimate_rademacher(
    x: ArrayLike, y: ArrayLike, *, weight_norm: float, tau: float, n_classes: int, draws: int = 32, seed: int = 0
) -> float:
    """Estimate the Rademacher complexity of linear models' comp-sum losses on a sample.

        E_σ sup_W mean_i σ_i loss(W x_i, y_i)

    Each draw of signs σ gets a projected gradient ascent, which can only fall short of the supremum. The estimate
    shows how loose `linear_complexity` is; it is not itself a bound.

    Args:
        x: The inputs, [m, ...].
        y: Their classes, [m].
        weight_norm: The largest Frobenius norm of W.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.
        draws: How many sets of signs to average over.
        seed: The seed of the signs.

    Returns:
        The estimate.

    Example:
        >>> options = {"weight_norm": 1, "tau": 1, "n_classes": 3}
        >>> bound = im.theory.linear_complexity(input_norm=2, examples=len(x), **options).rademacher
        >>> 0 < im.theory.estimate_rademacher(x, y, **options) < bound
        True
    """
    tau, n = domain.check_tau(tau), int(domain.check_classes(n_classes))
    radius, draws = domain.positive(weight_norm, "weight_norm", "A norm"), int(domain.whole(draws, "draws", least=1))
    inputs, labels = domain.labelled_sample(x, y, n)
    inputs, one_hot = inputs.reshape(len(inputs), -1), np.eye(n)[labels]
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (draws, len(inputs)))
    # Subtracting the loss at W = 0 leaves the expectation as it is, and removes most of the variance.
    baseline = phi_of_log(np.log(n), tau)
    weights, best = np.zeros((draws, inputs.shape[1], n)), np.zeros(draws)
    for step in range(ASCENT_STEPS):
        entropies = cross_entropies(inputs @ weights)
        own = (entropies * one_hot).sum(-1)
        best = np.maximum(best, (signs * (phi_of_log(own, tau) - baseline)).mean(-1))
        log_slopes = (1 - tau) * own
        slopes = signs * np.exp(log_slopes - log_slopes.max(-1, keepdims=True))  # only the direction matters
        gradient = inputs.T @ (slopes[..., None] * (np.exp(-entropies) - one_hot))
        length = np.linalg.norm(gradient, axis=(1, 2), keepdims=True)
        weights += radius * (1 - step / ASCENT_STEPS) * gradient / np.where(length > 0, length, 1)
        weights /= np.maximum(np.linalg.norm(weights, axis=(1, 2), keepdims=True) / radius, 1)
    return float(best.mean())
