"""Whether some classifier has no adversarial error on a sample (PSAL Definition 3)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.spatial.distance import cdist

from ironmargin.errors import InputError
from ironmargin.theory import domain
from ironmargin.theory.domain import Array
from ironmargin.theory.linear import check_ball, dual_norm

BLOCK = 1024
FEASIBLE, OUT_OF_STEPS, INFEASIBLE = 0, 1, 2  # SciPy's statuses
UNDECIDED = "The solver could not decide linear realizability. Standardise the features, or try another radius."


def is_realizable(x: ArrayLike, y: ArrayLike, *, eps: float, p: float, linear: bool = False) -> bool:
    """Whether some classifier is right on the whole ℓp ball around every example (PSAL Definition 3).

    Among all functions, that is so when examples of different classes are more than 2 eps apart. In a realizable
    problem the adversarial error's minimizability gap is zero.

    Args:
        x: The inputs, [m, ...].
        y: Their classes, [m].
        eps: The radius.
        p: The order of the norm, from 1 to `math.inf`.
        linear: Ask the same of linear classifiers with a bias, on unbounded inputs. This is solved numerically.

    Returns:
        True if there is such a classifier.

    Example:
        >>> [im.theory.is_realizable([[0.0], [1.0]], [0, 1], eps=eps, p=2) for eps in (0.4, 0.6)]
        [True, False]
    """
    eps, p = check_ball(eps, p)
    inputs, labels = domain.labelled_sample(x, y)
    inputs, labels = inputs.reshape(len(inputs), -1), np.unique(labels, return_inverse=True)[1]
    for label in range(labels.max()):
        own, others = inputs[labels == label], inputs[labels > label]
        for start in range(0, len(own), BLOCK):
            if cdist(own[start : start + BLOCK], others, "minkowski", p=p).min() <= 2 * eps:
                return False
    if not linear or labels.max() == 0:
        return True
    centred = inputs - inputs.mean(0)
    size = abs(centred).max()
    decide = _by_linear_program if p in (1, np.inf) else _by_descent
    return decide(_Constraints.of(centred / size, labels), eps / size, p)


class _Constraints(NamedTuple):
    """Each example must lead each rival by 1 after the attack: leads @ w − eps · pair_of @ ‖slopes @ w‖_q ≥ 1.

    w holds every class's weights and bias. They can be scaled up, so a lead of 1 is as easy as any positive lead.
    """

    leads: sparse.csr_array  # [constraints, parameters]
    pair_of: sparse.csr_array  # [constraints, pairs of classes]
    slopes: sparse.csr_array  # [pairs × features, parameters]: w_a − w_b, without the bias

    @classmethod
    def of(cls, inputs: Array, labels: NDArray[np.intp]) -> "_Constraints":
        n, features = labels.max() + 1, inputs.shape[1]
        first, second = np.triu_indices(n, 1)
        pairs = np.eye(n)[first] - np.eye(n)[second]
        extended = np.column_stack([inputs, np.ones(len(inputs))])
        blocks = [sparse.kron(pair[None], (pair[labels, None] * extended)[pair[labels] != 0]) for pair in pairs]
        pair_of = sparse.block_diag([np.ones((block.shape[0], 1)) for block in blocks])
        slopes = sparse.kron(pairs, sparse.eye(features, features + 1))
        return cls(*map(sparse.csr_array, (sparse.vstack(blocks), pair_of, slopes)))


def _by_linear_program(constraints: _Constraints, eps: float, p: float) -> bool:
    """Extra variables bound the slopes' sizes: one for each entry if q = 1, and one for each pair if q = ∞."""
    leads, pair_of, slopes = constraints
    pairs = pair_of.shape[1]
    entries_of_pair = sparse.kron(sparse.eye(pairs), np.ones((1, slopes.shape[0] // pairs)))
    norms, sizes = (pair_of, entries_of_pair.T) if p == 1 else (pair_of @ entries_of_pair, sparse.eye(slopes.shape[0]))
    rows = sparse.bmat([[-leads, eps * norms], [slopes, -sizes], [-slopes, -sizes]])
    limits = np.concatenate([-np.ones(leads.shape[0]), np.zeros(2 * slopes.shape[0])])
    solution = linprog(np.zeros(rows.shape[1]), A_ub=rows, b_ub=limits, bounds=(None, None), method="highs-ipm")
    if solution.status not in (FEASIBLE, INFEASIBLE):
        raise InputError(UNDECIDED)
    return solution.status == FEASIBLE


def _by_descent(constraints: _Constraints, eps: float, p: float) -> bool:
    """The sum of squared shortfalls is convex. Its minimum is 0 if the sample is realizable, and else at least 1."""
    leads, pair_of, slopes = constraints

    def shortfall(w: Array) -> tuple[float, Array]:
        directions = (slopes @ w).reshape(pair_of.shape[1], -1)
        norms = dual_norm(directions, p)
        short = np.maximum(1 - leads @ w + eps * (pair_of @ norms), 0)
        if short.max() < 1:
            return 0.0, np.zeros_like(w)  # every lead is positive, which settles it
        worst = np.sign(directions) * (abs(directions) / np.where(norms > 0, norms, 1)[:, None]) ** (1 / (p - 1))
        return short @ short, 2 * (eps * ((short @ pair_of)[:, None] * worst).ravel() @ slopes - short @ leads)

    solution = minimize(shortfall, leads.mean(0), jac=True, method="L-BFGS-B", options={"ftol": 1e-11, "gtol": 1e-9})
    if solution.fun > 0 and solution.status == OUT_OF_STEPS:
        raise InputError(UNDECIDED)
    return bool(solution.fun == 0)
