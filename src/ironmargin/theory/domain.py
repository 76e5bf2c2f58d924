"""Turns arguments into arrays, and refuses those outside a theorem's domain by naming the assumption."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ironmargin.errors import InputError

Array: TypeAlias = NDArray[np.float64]
Values: TypeAlias = Any  # a float when the arguments are scalars, an array when they are not

# Wide enough for a softmax that was computed in float32.
SUM_TOLERANCE = 1e-5


def unwrap(values: ArrayLike) -> Values:
    array = np.asarray(values)
    return array.item() if array.ndim == 0 else array


def numbers(values: ArrayLike, name: str) -> Array:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number or an array of numbers: {error}") from error


def single(array: Array, name: str) -> float:
    if array.ndim:
        raise InputError(f"{name} must be one number here, but has shape {array.shape}.")
    return float(array)


def assume(holds: ArrayLike, assumption: str, name: str, values: ArrayLike) -> None:
    """Raise unless `holds` is true everywhere, quoting the first value for which it is not."""
    valid, candidates = np.broadcast_arrays(holds, values)
    if not valid.all():
        raise InputError(f"{assumption}, but {name} is {candidates[~valid].flat[0]:.10g}.")


def non_negative(values: ArrayLike, name: str, subject: str) -> Array:
    array = numbers(values, name)
    assume((array >= 0) & np.isfinite(array), f"{subject} must be finite and at least 0", name, array)
    return array


def positive(value: float, name: str, subject: str) -> float:
    array = numbers(value, name)
    assume((array > 0) & np.isfinite(array), f"{subject} must be finite and above 0", name, array)
    return single(array, name)


def whole(values: ArrayLike, name: str, *, least: int) -> Array:
    array = numbers(values, name)
    is_whole = np.isfinite(array) & (array == np.round(array))
    assume(is_whole & (array >= least), f"A whole number of at least {least} is assumed", name, array)
    return array


def check_taus(tau: ArrayLike) -> Array:
    return non_negative(tau, "tau", "The comp-sum exponent τ")


def check_tau(tau: float) -> float:
    return single(check_taus(tau), "tau")


def check_rho(rho: float) -> float:
    return positive(rho, "rho", "The margin ρ")


def check_nu(nu: float) -> float:
    return single(non_negative(nu, "nu", "The weight ν of the smooth term"), "nu")


def check_smoothing(share: float) -> float:
    array = numbers(share, "label_smoothing")
    assume((array >= 0) & (array <= 1), "Label smoothing is a share from 0 to 1", "label_smoothing", array)
    return single(array, "label_smoothing")


def check_classes(n_classes: ArrayLike) -> Array:
    return whole(n_classes, "n_classes", least=2)


def check_gaps(gap: ArrayLike, zero_one_gap: ArrayLike) -> tuple[Array, Array]:
    subject = "A minimizability gap"
    return non_negative(gap, "gap", subject), non_negative(zero_one_gap, "zero_one_gap", subject)


def distribution(values: ArrayLike, name: str = "probabilities") -> Array:
    """Probabilities along the last axis."""
    array = np.atleast_1d(non_negative(values, name, "A probability"))
    total = array.sum(-1, keepdims=True)
    assume(abs(total - 1) <= SUM_TOLERANCE, f"The {name} must sum to 1 along the last axis", "their sum", total)
    return array / total


def point_weights(weights: ArrayLike | None, count: int) -> Array:
    """The marginal distribution over `count` points: uniform unless given."""
    if weights is None:
        return np.full(count, 1 / count)
    marginal = distribution(weights, "weights")
    if marginal.shape != (count,):
        raise InputError(f"weights must hold one number for each of the {count} points, not shape {marginal.shape}.")
    return marginal


def finite(values: ArrayLike, name: str, axes: str, *, ndim: int) -> Array:
    """A finite array that is not empty and has at least `ndim` axes, which `axes` describes."""
    array = numbers(values, name)
    if array.ndim < ndim or array.size == 0:
        raise InputError(f"{name} must have shape {axes} and not be empty, but has shape {array.shape}.")
    assume(np.isfinite(array), f"{name} must be finite", "one entry", array)
    return array


def same_classes(scores: Array, probabilities: Array) -> None:
    if scores.ndim == 0 or scores.shape[-1] < 2 or scores.shape[-1] != probabilities.shape[-1]:
        raise InputError(
            "scores and probabilities need one entry for each of at least 2 classes along the last axis, but have "
            f"shapes {scores.shape} and {probabilities.shape}. Write one logit h as the two scores [-h/2, h/2]."
        )


def labelled_sample(x: ArrayLike, y: ArrayLike, n_classes: int | None = None) -> tuple[Array, NDArray[np.intp]]:
    """Inputs [m, ...] and their labels [m], counted from 0."""
    inputs = finite(x, "x", "[examples, features...]", ndim=2)
    labels = whole(y, "a label", least=0)
    if labels.shape != (len(inputs),):
        raise InputError(f"y must hold one label for each of the {len(inputs)} examples, not shape {labels.shape}.")
    if n_classes is not None:
        assume(labels < n_classes, f"Labels of {n_classes} classes run from 0 to {n_classes - 1}", "a label", labels)
    return inputs, labels.astype(np.intp)
