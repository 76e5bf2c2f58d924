"""Φ^τ, and the transformations T_τ and Γ_τ of comp-sum Theorem 1 (Mao, Mohri and Zhong, 2023)."""

import numpy as np
from numpy.typing import ArrayLike

from ironmargin.theory import domain
from ironmargin.theory.domain import Array, Values


def phi(u: ArrayLike, *, tau: ArrayLike) -> Values:
    """The outer function of the comp-sum losses.

        Φ^τ(u) = ((1 + u)^(1−τ) − 1)/(1 − τ),  and log(1 + u) at τ = 1

    Args:
        u: Values of at least 0.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.

    Returns:
        Φ^τ(u). The arguments broadcast, and the result has their common shape.

    Example:
        >>> im.theory.phi([0, 1, 3], tau=2).round(3).tolist()
        [0.0, 0.5, 0.75]
    """
    argument = domain.non_negative(u, "u", "The argument of Φ^τ")
    return domain.unwrap(phi_of_log(np.log1p(argument), domain.check_taus(tau)))


def phi_of_log(s: Array, tau: Array | float) -> Array:
    """Φ^τ(e^s − 1): the comp-sum loss of an example whose cross-entropy is s."""
    power = 1 - np.asarray(tau)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(power == 0, s, np.expm1(power * s) / power)


def transform(beta: ArrayLike, *, tau: ArrayLike, n_classes: ArrayLike, polynomial: bool = False) -> Values:
    """T_τ(β): the least comp-sum regret of a classifier whose 0/1 regret is β (comp-sum Theorem 1).

    With r = 1/(2−τ) and the power mean M = (((1+β)^r + (1−β)^r)/2)^(1/r), it is

        2^(1−τ) (1 − M)/(1−τ)                      τ < 1
        ((1+β) log(1+β) + (1−β) log(1−β))/2        τ = 1
        n^(1−τ) (M − 1)/(τ−1)                      1 < τ < 2
        n^(1−τ) β/(τ−1)                            τ ≥ 2

    Args:
        beta: The 0/1 regret β, from 0 to 1.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.
        polynomial: Give the lower bound of eq. 6 instead: β²/(2^τ (2−τ)) for τ < 1, and β²/(2n^(τ−1)) for τ < 2.

    Returns:
        T_τ(β). The arguments broadcast, and the result has their common shape.

    Example:
        >>> round(im.theory.transform(0.5, tau=2, n_classes=10), 3)
        0.05
    """
    regret = domain.numbers(beta, "beta")
    domain.assume((regret >= 0) & (regret <= 1), "Theorem 1 defines T_τ for a 0/1 regret in [0, 1]", "beta", regret)
    exponent, n = domain.check_taus(tau), domain.check_classes(n_classes)
    if polynomial:
        return domain.unwrap(_coefficient(exponent, n) * np.where(exponent < 2, regret**2, regret))
    return domain.unwrap(_transform(regret, exponent, n))


def inverse_transform(t: ArrayLike, *, tau: ArrayLike, n_classes: ArrayLike, polynomial: bool = False) -> Values:
    """Γ_τ(t) = T_τ⁻¹(t): the largest 0/1 regret that a comp-sum regret of t allows.

    Above T_τ(1), where the inverse does not exist, it is 1.

    Args:
        t: The comp-sum regret, at least 0.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.
        polynomial: Give the upper bound of eq. 7 instead, which is not cut off at 1.

    Returns:
        Γ_τ(t). The arguments broadcast, and the result has their common shape.

    Example:
        >>> round(im.theory.inverse_transform(0.01, tau=1, n_classes=10), 3)
        0.141
    """
    regret = domain.non_negative(t, "t", "A comp-sum regret")
    exponent, n = domain.check_taus(tau), domain.check_classes(n_classes)
    if polynomial:
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            scaled = np.where(regret > 0, regret / _coefficient(exponent, n), 0)
        return domain.unwrap(np.where(exponent < 2, np.sqrt(scaled), scaled))

    # Non-negative doubles are ordered as their bits are, so bisecting the bits is as exact at 1e-150 as at 0.5.
    low = np.zeros(np.broadcast(regret, exponent, n).shape, dtype=np.int64)
    high = np.ones(low.shape).view(np.int64)
    while (high - low > 1).any():
        middle = np.asarray(low + (high - low) // 2)
        below = _transform(middle.view(np.float64), exponent, n) < regret
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    # T_τ is so steep at 1 that rounding can make it reach T_τ(1) a few doubles early.
    inverse = np.where(regret >= _transform(np.ones(()), exponent, n), 1, high.view(np.float64))
    return domain.unwrap(np.where(regret > 0, inverse, 0))


def zero_one_bound(
    excess: ArrayLike, *, tau: ArrayLike, n_classes: ArrayLike, gap: ArrayLike = 0, zero_one_gap: ArrayLike = 0
) -> Values:
    """How far a model's clean error can be above the best in its class (comp-sum Theorem 1).

        R_0/1(h) − R*_0/1 ≤ Γ_τ(excess + gap) − zero_one_gap

    The class must be symmetric and complete, so a gap from Theorem 5, whose scores are bounded, does not belong here.

    Args:
        excess: The model's comp-sum risk less the best in the class, R_τ(h) − R*_τ.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        n_classes: The number of classes n.
        gap: The loss's minimizability gap.
        zero_one_gap: The error's minimizability gap.

    Returns:
        The bound. The arguments broadcast, and the result has their common shape.

    Example:
        >>> round(im.theory.zero_one_bound(0.01, tau=1, n_classes=10, gap=0.01), 3)
        0.199
    """
    surrogate_gap, target_gap = domain.check_gaps(gap, zero_one_gap)
    regret = domain.non_negative(excess, "excess", "An excess risk") + surrogate_gap
    return domain.unwrap(inverse_transform(regret, tau=tau, n_classes=n_classes) - target_gap)


def tight_example(beta: ArrayLike, *, tau: float, n_classes: int) -> tuple[Array, Array]:
    """A case that meets the bound, with 0/1 regret β and comp-sum regret T_τ(β) (comp-sum Theorem 2).

    Two labels have probabilities (1 ± β)/2 and equal scores, and the tie goes to the less likely. The other scores
    are −∞: with more than two classes, finite scores approach the bound without reaching it.

    Args:
        beta: The 0/1 regret β, from 0 to 1, of any shape [...].
        tau: The comp-sum exponent τ, from 0 to 1.
        n_classes: The number of classes n.

    Returns:
        The scores and the probabilities, each [..., n].

    Example:
        >>> scores, probabilities = im.theory.tight_example(0.5, tau=1, n_classes=3)
        >>> scores.tolist(), probabilities.tolist()
        ([0.0, 0.0, -inf], [0.75, 0.25, 0.0])
    """
    domain.assume(domain.check_tau(tau) <= 1, "Theorem 2 shows tightness for τ in [0, 1] only", "tau", tau)
    regret = domain.numbers(beta, "beta")
    domain.assume((regret >= 0) & (regret <= 1), "Theorem 2 assumes a 0/1 regret in [0, 1]", "beta", regret)
    probabilities = np.zeros((*regret.shape, int(domain.check_classes(n_classes))))
    probabilities[..., 0], probabilities[..., 1] = (1 + regret) / 2, (1 - regret) / 2
    scores = np.full(probabilities.shape, -np.inf)
    scores[..., :2] = 0
    return scores, probabilities


def _coefficient(tau: Array, n: Array) -> Array:
    """The coefficient of β² (τ < 2) or of β (τ ≥ 2) in eq. 6."""
    with np.errstate(divide="ignore"):
        return np.where(tau < 1, 2**-tau / (2 - tau), n ** (1 - tau) / np.where(tau < 2, 2, tau - 1))


def _transform(beta: Array, tau: Array, n: Array) -> Array:
    """T_τ without the printed form's cancellations: M − 1 is of order (τ−1)β², and r is unbounded near τ = 2."""
    with np.errstate(all="ignore"):  # every branch is computed everywhere, and each is used only where it is sound
        e, a = (tau - 1) / (2 - tau), np.arctanh(beta)
        log_mean = np.where(
            (beta < 0.5) & (e * a < 1),
            e / 2 * np.log1p(-(beta**2)) + np.log1p(2 * np.sinh(e * a / 2) ** 2 + beta * np.sinh(e * a)),
            e * np.log1p(beta) + np.where(beta < 1, np.log1p((1 - beta) / 2 * np.expm1(-2 * e * a)), 0),
        )
        general = np.where(tau < 1, 2, n) ** (1 - tau) * np.expm1((2 - tau) * log_mean) / (tau - 1)
        logistic = np.where(
            beta < 0.5, np.log1p(-(beta**2)) / 2 + beta * a, np.log1p(beta) - np.where(beta < 1, (1 - beta) * a, 0)
        )
        # abs() turns the −0.0 at β = 0 into 0.0.
        return np.abs(np.select([tau >= 2, tau == 1], [_coefficient(tau, n) * beta, logistic], general))
