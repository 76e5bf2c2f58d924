"""Conditional adversarial risks, with the ball given as a finite set of points.

`scores` is [..., k, n]: the n scores at k points of the ball, the first being x itself. `probabilities` is
[..., n]. Each label meets its own worst point.
"""

import numpy as np
from numpy.typing import ArrayLike

from ironmargin.errors import InputError, check_choice
from ironmargin.theory import domain
from ironmargin.theory.auxiliaries import Function, auxiliary_function
from ironmargin.theory.domain import Array, Values
from ironmargin.theory.risks import expectation
from ironmargin.theory.transforms import phi_of_log

FORMS = ("sum", "max", "constrained")


def adversarial_error(scores: ArrayLike, probabilities: ArrayLike) -> Values:
    """The expected adversarial error at one input, over its label.

        Σ_y p_y · 1[y fails to lead strictly at some point]

    Its minimum over a locally ρ-consistent class is 1 − max p.

    Args:
        scores: The n scores h at k points of the ball, [..., k, n]. The first point is x itself.
        probabilities: The distribution p of the label, [..., n].

    Returns:
        The error, [...].

    Example:
        >>> scores = [[1, 0], [0.5, 0]]  # at x, and at one other point
        >>> im.theory.adversarial_error(scores, [0.8, 0.2])
        0.2
    """
    h, p = _ball(scores, probabilities)
    return domain.unwrap(expectation(np.where((_differences(h) <= 0).any((-3, -1)), 1.0, 0.0), p))


def margin_risk(
    scores: ArrayLike, probabilities: ArrayLike, *, rho: float, tau: float = 0, ramp: Function | None = None
) -> Values:
    """The expected adversarial margin loss at one input. At τ = 0 it is PSAL's adversarial sum loss.

        Σ_y p_y sup Φ^τ(Σ_{j≠y} Ψ((h_y − h_j)/ρ))

    Args:
        scores: The n scores h at k points of the ball, [..., k, n]. The first point is x itself.
        probabilities: The distribution p of the label, [..., n].
        rho: The lead ρ over a rival class that counts as safe.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        ramp: Ψ, a NumPy function that falls from 1 to 0 on [0, 1]. The default is clip(1 − t, 0, 1).

    Returns:
        The risk, [...].

    Example:
        >>> scores = [[1, 0], [0.5, 0]]  # at x, and at one other point
        >>> round(im.theory.margin_risk(scores, [0.8, 0.2], rho=1), 3)
        0.6
    """
    h, p = _ball(scores, probabilities)
    terms = auxiliary_function(ramp or "margin")(_differences(h) / domain.check_rho(rho))
    return domain.unwrap(expectation(phi_of_log(np.log1p(terms.sum(-1).max(-2)), domain.check_tau(tau)), p))


def minimal_margin_risk(probabilities: ArrayLike, *, tau: float = 0) -> Values:
    """The least `margin_risk` in a symmetric, locally ρ-consistent class.

        Σ_k p_(k) Φ^τ(k),  with p_(0) ≥ p_(1) ≥ …

    Args:
        probabilities: The distribution p of the label, [..., n].
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.

    Returns:
        The least risk, [...].

    Example:
        >>> round(im.theory.minimal_margin_risk([0.5, 0.3, 0.2]), 3)
        0.7
    """
    ranked = np.sort(domain.distribution(probabilities))[..., ::-1]
    ranks = np.arange(int(domain.check_classes(ranked.shape[-1])))
    return domain.unwrap(ranked @ phi_of_log(np.log1p(ranks), domain.check_tau(tau)))


def smooth_risk(
    scores: ArrayLike,
    probabilities: ArrayLike,
    *,
    rho: float,
    nu: float,
    tau: float = 0,
    auxiliary: str | Function = "exponential",
    form: str = "sum",
    squared: bool = False,
) -> Values:
    """The expected smooth adversarial loss at one input: Σ_y p_y (clean loss + ν · smooth term).

    With Δ_j = h_y − h_j, the loss of the sum form is

        Φ^τ(Σ_j Φ(Δ_j/ρ)) + ν sup ‖Δ(x′) − Δ(x)‖₂

    That is PSAL at τ = 0, and ADV-COMP-SUM with the exponential auxiliary. The constrained form has the rivals'
    centred, negated scores for Δ. The max form has the margin m = min Δ, and the smooth term m(x) − inf m(x′).

    Args:
        scores: The n scores h at k points of the ball, [..., k, n]. The first point is x itself.
        probabilities: The distribution p of the label, [..., n].
        rho: The lead ρ over a rival class that counts as safe.
        nu: The weight ν of the smooth term.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        auxiliary: Φ: "exponential", "logistic", "margin" or a NumPy function.
        form: "sum", "max" or "constrained".
        squared: Whether the smooth term is squared.

    Returns:
        The risk, [...].

    Example:
        >>> scores = [[1, 0], [0.5, 0]]  # at x, and at one other point
        >>> round(im.theory.smooth_risk(scores, [0.8, 0.2], rho=1, nu=1, auxiliary="margin"), 3)
        0.7
    """
    h, p = _ball(scores, probabilities)
    check_choice("form", form, FORMS)
    if form == "constrained":
        leads = _rivals(h.mean(-1, keepdims=True) - h)
    else:
        leads = _differences(h).min(-1, keepdims=True) if form == "max" else _differences(h)
    lost = leads[..., :1, :, :] - leads
    term = (lost[..., 0] if form == "max" else np.linalg.norm(lost, axis=-1)).max(-2)
    with np.errstate(over="ignore"):
        total = auxiliary_function(auxiliary)(leads[..., 0, :, :] / domain.check_rho(rho)).sum(-1)
    clean = phi_of_log(np.log1p(total), domain.check_tau(tau))
    return domain.unwrap(expectation(clean + domain.check_nu(nu) * (term**2 if squared else term), p))


def local_rho(scores: ArrayLike, *, softmax: bool = False) -> Values:
    """The largest ρ for which a hypothesis witnesses local ρ-consistency at one input.

    That is the least distance between two labels' scores over the ball, or 0 if their order changes. A class is locally
    ρ-consistent if every x has such a witness.

    Args:
        scores: The n scores h at k points of the ball, [..., k, n]. The first point is x itself.
        softmax: Give the ρ′ = ρ / Σ_y exp(sup h_y) that PSAL's section 4 derives for the softmax of these scores. The
            lowest score is first shifted to 0, since the printed form fails on negative scores.

    Returns:
        That ρ, [...].

    Example:
        >>> scores = [[1, 0], [0.5, 0]]  # at x, and at one other point
        >>> im.theory.local_rho(scores)
        0.5
    """
    h = domain.finite(scores, "scores", "[..., points, classes]", ndim=2)
    domain.check_classes(h.shape[-1])
    in_clean_order = np.take_along_axis(h, h[..., :1, :].argsort(-1), -1)
    rho = np.maximum(np.diff(in_clean_order).min((-2, -1)), 0)
    if softmax:
        rho = rho * np.exp(h.min((-2, -1)) - np.logaddexp.reduce(h.max(-2), axis=-1))
    return domain.unwrap(rho)


def _rivals(values: Array) -> Array:
    """[..., n] to [..., n, n−1]: row y holds every entry but y's."""
    n = values.shape[-1]
    return values[..., (np.arange(n)[:, None] + np.arange(1, n)) % n]


def _differences(scores: Array) -> Array:
    return scores[..., None] - _rivals(scores)


def _ball(scores: ArrayLike, probabilities: ArrayLike) -> tuple[Array, Array]:
    h, p = domain.finite(scores, "scores", "[..., points, classes]", ndim=2), domain.distribution(probabilities)
    domain.same_classes(h, p)
    if p.ndim >= h.ndim:
        raise InputError(
            f"scores need an axis for the points of the ball, [..., points, classes], but have shape {h.shape} beside "
            f"probabilities of shape {p.shape}."
        )
    return h, p
