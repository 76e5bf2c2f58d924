"""Conditional risks of the comp-sum and 0/1 losses, their minima, and minimizability gaps."""

import numpy as np
from numpy.typing import ArrayLike

from ironmargin.errors import InputError
from ironmargin.theory import domain
from ironmargin.theory.domain import Array, Values
from ironmargin.theory.transforms import phi, phi_of_log


def conditional_risk(scores: ArrayLike, probabilities: ArrayLike, *, tau: float) -> Values:
    """The expected comp-sum loss at one input, over its label.

        Σ_y p_y Φ^τ(Σ_{j≠y} exp(h_j − h_y))

    Args:
        scores: The scores h, [..., n]. A score may be −∞.
        probabilities: The distribution p of the label, [..., n].
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.

    Returns:
        The risk, [...].

    Example:
        >>> round(im.theory.conditional_risk([0, 0], [0.8, 0.2], tau=1), 3)
        0.693
    """
    h, p = _scores_and_probabilities(scores, probabilities)
    return domain.unwrap(_risk(h, p, domain.check_tau(tau)))


def minimal_risk(probabilities: ArrayLike, *, tau: float, score_bound: float | None = None) -> Values:
    """The infimum of `conditional_risk` over the scores (comp-sum Theorems 4 and 5).

        ((Σ p^(1/(2−τ)))^(2−τ) − 1)/(1−τ)      τ < 2
        (1 − max p)/(τ − 1)                    τ ≥ 2, where the printed eq. 10 gives the maximum instead
        Φ^τ((n−1) exp(−2 score_bound))         with a bound on the scores

    Args:
        probabilities: The distribution p of the label, [..., n].
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        score_bound: Keep the scores within ± this. Theorem 5 then assumes that the label is certain.

    Returns:
        The least risk, [...].

    Example:
        >>> round(im.theory.minimal_risk([0.8, 0.2], tau=1), 3)  # the entropy
        0.5
    """
    p, tau = domain.distribution(probabilities), domain.check_tau(tau)
    n_classes = domain.check_classes(p.shape[-1])
    if score_bound is not None:
        likeliest = p.max(-1)
        domain.assume(likeliest == 1, "Theorem 5 assumes deterministic labels", "the largest probability", likeliest)
        bound = domain.non_negative(score_bound, "score_bound", "The bound on the scores")
        return domain.unwrap(likeliest * phi((n_classes - 1) * np.exp(-2 * bound), tau=tau))
    if tau >= 2:
        return domain.unwrap(np.sort(p)[..., :-1].sum(-1) / (tau - 1))
    # The risk at the minimiser is a sum of positive terms, where the closed form cancels near τ = 1.
    with np.errstate(divide="ignore"):
        return domain.unwrap(_risk(np.log(p) / (2 - tau), p, tau))


def conditional_regret(scores: ArrayLike, probabilities: ArrayLike, *, tau: float) -> Values:
    """How far the comp-sum loss at one input is above the least possible: `conditional_risk` − `minimal_risk`.

    Args:
        scores: The scores h, [..., n]. A score may be −∞.
        probabilities: The distribution p of the label, [..., n].
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.

    Returns:
        The regret, [...].

    Example:
        >>> round(im.theory.conditional_regret([0, 0], [0.8, 0.2], tau=1), 3)
        0.193
    """
    regret = conditional_risk(scores, probabilities, tau=tau) - minimal_risk(probabilities, tau=tau)
    return domain.unwrap(np.maximum(regret, 0))


def zero_one_regret(scores: ArrayLike, probabilities: ArrayLike) -> Values:
    """How far the error at one input is above the least possible: max p − p_prediction.

    As in comp-sum Theorem 1, a tie goes to the highest index.

    Args:
        scores: The scores h, [..., n]. A score may be −∞.
        probabilities: The distribution p of the label, [..., n].

    Returns:
        The regret, [...].

    Example:
        >>> round(im.theory.zero_one_regret([0, 1], [0.8, 0.2]), 3)
        0.6
    """
    h, p = np.broadcast_arrays(*_scores_and_probabilities(scores, probabilities))
    predicted = np.take_along_axis(p[..., ::-1], h[..., ::-1].argmax(-1, keepdims=True), -1)
    return domain.unwrap(p.max(-1) - predicted[..., 0])


def minimizability_gap(risks: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """What the best hypothesis of a class loses by having to serve all inputs at once.

        min_h E_x[risk] − E_x[min_h risk]

    Args:
        risks: Any loss's conditional risks, [hypotheses, points].
        weights: The distribution of x, [points]. It is uniform by default.

    Returns:
        The gap, which is at least 0.

    Example:
        >>> im.theory.minimizability_gap([[0, 1], [1, 0]])
        0.5
    """
    table = domain.finite(risks, "risks", "[hypotheses, points]", ndim=2)
    if table.ndim > 2:
        raise InputError(f"risks must have shape [hypotheses, points], but has shape {table.shape}.")
    return float(((table - table.min(0)) @ domain.point_weights(weights, table.shape[1])).min())


def gap_bound(
    exponential_risk: float,
    probabilities: ArrayLike,
    *,
    tau: float,
    score_bound: float | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """An upper bound on a comp-sum loss's minimizability gap (comp-sum Theorems 4 and 5).

        gap ≤ Φ^τ(exponential_risk) − E_x[minimal_risk]

    Args:
        exponential_risk: The best risk in the class at τ = 0.
        probabilities: The distribution of the label at each point, [points, n].
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        score_bound: As for `minimal_risk`. This gives Theorem 5, whose bound never grows with τ (Lemma 1).
        weights: The distribution of x, [points]. It is uniform by default.

    Returns:
        The bound.

    Example:
        >>> round(im.theory.gap_bound(1.0, [[1, 0], [0, 1]], tau=2), 3)
        0.5
    """

    def expected_minimum(exponent: float) -> float:
        minima = np.ravel(minimal_risk(probabilities, tau=exponent, score_bound=score_bound))
        return float(minima @ domain.point_weights(weights, len(minima)))

    best, floor = domain.non_negative(exponential_risk, "exponential_risk", "A risk"), expected_minimum(0)
    assumption = f"No hypothesis has a sum-exponential risk below the expected pointwise minimum, {floor:.10g}"
    domain.assume(best >= floor * (1 - 1e-12), assumption, "exponential_risk", best)
    return max(phi(best, tau=tau) - expected_minimum(tau), 0.0)


def cross_entropies(scores: Array) -> Array:
    """−log softmax for every label, keeping the digits of the leader's tiny value."""
    leader = scores.argmax(-1, keepdims=True)
    behind = np.take_along_axis(scores, leader, -1) - scores
    rivals = np.exp(-behind)
    np.put_along_axis(rivals, leader, 0, -1)
    return behind + np.log1p(rivals.sum(-1, keepdims=True))


def expectation(losses: Array, probabilities: Array) -> Array:
    """The mean over labels, to which an impossible label adds nothing even if its loss is infinite."""
    return (probabilities * np.where(probabilities > 0, losses, 0)).sum(-1)


def _risk(scores: Array, probabilities: Array, tau: float) -> Array:
    return expectation(phi_of_log(cross_entropies(scores), tau), probabilities)


def _scores_and_probabilities(scores: ArrayLike, probabilities: ArrayLike) -> tuple[Array, Array]:
    h, p = domain.numbers(scores, "scores"), domain.distribution(probabilities)
    domain.same_classes(h, p)
    domain.assume(np.isfinite(h.max(-1)), "The largest score must be finite", "it", h.max(-1))
    return h, p
