"""The exact adversarial margins and risk of a linear classifier, under any ℓp norm."""

import numpy as np
from numpy.typing import ArrayLike

from ironmargin.errors import InputError
from ironmargin.theory import domain
from ironmargin.theory.domain import Array


def linear_margins(
    weight: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    eps: float,
    p: float,
    bias: ArrayLike = 0,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """A linear classifier's exact worst margins, over ‖δ/scale‖_p ≤ eps within the bounds.

    Without bounds, and with 1/p + 1/q = 1, an example's worst margin is

        min_{j≠y} (w_y − w_j)·x + b_y − b_j − eps ‖w_y − w_j‖_q

    Args:
        weight: The weights w, [n, features]. [features] or [1, features] is one logit, for the labels 0 and 1.
        x: The inputs, [m, ...].
        y: Their classes, [m].
        eps: The radius.
        p: The order of the norm, from 1 to `math.inf`.
        bias: The biases b, [n].
        bounds: The valid range (low, high) of an input, which broadcasts over one example. By default there is none.
        scale: A unit for each feature, which broadcasts over one example.

    Returns:
        The margins, [m]. An example is robust where its margin is above 0.

    Example:
        >>> im.theory.linear_margins([3, 4], [[1, 1], [0, 0.25]], [1, 1], eps=0.5, p=2).round(3).tolist()
        [4.5, -1.5]
    """
    eps, p = check_ball(eps, p)
    rows, offsets = _scorer(weight, bias)
    inputs, labels = domain.labelled_sample(x, y, len(rows))
    if rows.shape[1] != inputs[0].size:
        raise InputError(f"weight has {rows.shape[1]} columns, but an example has {inputs[0].size} features.")
    unit = domain.non_negative(1 if scale is None else scale, "scale", "A feature's scale")
    unit = np.broadcast_to(unit, inputs.shape[1:]).ravel()
    if bounds is not None:
        low, high = (domain.numbers(bound, "bounds") for bound in bounds)
        domain.assume((low <= inputs) & (inputs <= high), "x must lie within the bounds", "one entry", inputs)
        below, above = (
            room.reshape(len(inputs), -1) / np.where(unit > 0, unit, 1) for room in (inputs - low, high - inputs)
        )

    scores = inputs.reshape(len(inputs), -1) @ rows.T + offsets
    margins = np.full(len(inputs), np.inf)
    for label in np.unique(labels):
        own = labels == label
        for rival in np.delete(np.arange(len(rows)), label):
            slope = (rows[label] - rows[rival]) * unit
            if bounds is None or eps == 0:
                lost = eps * dual_norm(slope, p)
            else:
                lost = eps * _boxed_support(abs(slope), np.where(slope > 0, below[own], above[own]) / eps, p)
            margins[own] = np.minimum(margins[own], scores[own, label] - scores[own, rival] - lost)
    return margins


def linear_risk(
    weight: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    eps: float,
    p: float,
    bias: ArrayLike = 0,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
) -> float:
    """The exact adversarial error of a linear classifier: the share of `linear_margins` that are not above 0.

    Args:
        weight: The weights w, [n, features]. [features] or [1, features] is one logit, for the labels 0 and 1.
        x: The inputs, [m, ...].
        y: Their classes, [m].
        eps: The radius.
        p: The order of the norm, from 1 to `math.inf`.
        bias: The biases b, [n].
        bounds: The valid range (low, high) of an input, which broadcasts over one example. By default there is none.
        scale: A unit for each feature, which broadcasts over one example.

    Returns:
        The error, from 0 to 1.

    Example:
        >>> im.theory.linear_risk([3, 4], [[1, 1], [0, 0.25]], [1, 1], eps=0.5, p=2)
        0.5
    """
    return float(np.mean(linear_margins(weight, x, y, eps=eps, p=p, bias=bias, bounds=bounds, scale=scale) <= 0))


def check_ball(eps: float, p: float) -> tuple[float, float]:
    domain.assume(domain.numbers(p, "p") >= 1, "An ℓp ball is convex only for p in [1, ∞]", "p", p)
    return float(domain.non_negative(eps, "eps", "The radius")), float(p)


def dual_norm(vectors: Array, p: float) -> Array:
    """‖·‖_q along the last axis. Dividing by the largest entry keeps the powers in range when p is near 1."""
    q = np.inf if p == 1 else 1 / (1 - 1 / p)
    largest = abs(vectors).max(-1, keepdims=True)
    return largest[..., 0] * np.linalg.norm(vectors / np.where(largest > 0, largest, 1), ord=q, axis=-1)


def _boxed_support(slope: Array, room: Array, p: float) -> Array:
    """max slope·δ over ‖δ‖_p ≤ 1 and 0 ≤ δ ≤ room, for slope [features] ≥ 0 and room [m, features].

    The maximiser is min(room, c · slope^(q−1)) for some c. Features reach their limits one by one as c grows, and the
    rest share what is left of the budget as they would with no limits.
    """
    useful = slope > 0
    slope, room = slope[useful], np.minimum(room[:, useful], 1)
    if p == np.inf or not useful.any():
        return room @ slope
    with np.errstate(divide="ignore", over="ignore"):
        log_limit = np.broadcast_to(-slope, room.shape) if p == 1 else np.log(room) - np.log(slope) / (p - 1)
        order = log_limit.argsort(-1)
        slopes, room = slope[order], np.take_along_axis(room, order, -1)
        spent = np.cumsum(room**p, -1)
        if p > 1:  # add what the later features have taken by the time that this one is full
            later = np.logaddexp.accumulate(np.log(slopes[:, :0:-1]) * p / (p - 1), -1)[:, ::-1]
            spent[:, :-1] += np.exp(p * np.take_along_axis(log_limit, order, -1)[:, :-1] + later)
    full = spent <= 1
    left = np.maximum(1 - (full * room**p).sum(-1), 0) ** (1 / p)
    return (full * room * slopes).sum(-1) + left * dual_norm(~full * slopes, p)


def _scorer(weight: ArrayLike, bias: ArrayLike) -> tuple[Array, Array]:
    rows = np.atleast_2d(domain.finite(weight, "weight", "[classes, features]", ndim=1))
    rows, offsets = rows.reshape(len(rows), -1), domain.finite(bias, "bias", "[classes]", ndim=0)
    if offsets.shape not in ((), (len(rows),)):
        raise InputError(f"bias must hold one number for each of weight's {len(rows)} rows, not shape {offsets.shape}.")
    offsets = np.broadcast_to(offsets, len(rows))
    if len(rows) == 1:
        return np.concatenate([np.zeros_like(rows), rows]), np.concatenate([[0], offsets])
    return rows, offsets
