"""H-consistency bounds on the adversarial error, and the weight ν that they need."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from ironmargin.errors import check_choice
from ironmargin.theory import domain
from ironmargin.theory.auxiliaries import CONVEX, Function, auxiliary_function
from ironmargin.theory.domain import Array, Values
from ironmargin.theory.transforms import phi, phi_of_log

# Whether a form's clean loss adds a term for each rival. The binary form is the max form of two classes.
SUMS_OVER_RIVALS = {"sum": True, "constrained": True, "max": False, "binary": False}


def adversarial_bound(excess: ArrayLike, *, tau: float = 0, gap: ArrayLike = 0, zero_one_gap: ArrayLike = 0) -> Values:
    """How far a model's adversarial error can be above the best in its class (comp-sum Theorem 6).

        R_adv(h) − R*_adv ≤ (excess + gap)/Φ^τ(1) − zero_one_gap

    At τ = 0 it is PSAL Theorem 1. The class must be symmetric and locally ρ-consistent. The paper multiplies by Φ^τ(1),
    which two tied scores refute.

    Args:
        excess: The model's adversarial margin risk less the best in the class.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        gap: The loss's minimizability gap.
        zero_one_gap: The error's minimizability gap.

    Returns:
        The bound, in the common shape of `excess` and the gaps.

    Example:
        >>> round(im.theory.adversarial_bound(0.1, tau=1), 3)
        0.144
    """
    return _scaled(excess, phi(1, tau=tau), gap, zero_one_gap)


def smooth_bound(
    excess: ArrayLike,
    *,
    rho: float,
    nu: float,
    tau: float = 0,
    auxiliary: str | Function = "exponential",
    squared: bool = False,
    gap: ArrayLike = 0,
    zero_one_gap: ArrayLike = 0,
) -> Values:
    """The bound on the adversarial error for a smooth loss (comp-sum Corollary 1; PSAL Corollary 2 at τ = 0).

        R_adv(h) − R*_adv ≤ (excess + gap)/κ − zero_one_gap
        κ = min_{m ≥ 0} Φ^τ(Φ(m/ρ)) + νm,  with m² if squared

    With the plain norm and ν ≥ 1/ρ, or for a custom ramp ν ≥ its Lipschitz constant, κ = Φ^τ(1) and these are the
    papers' corollaries. The bound at other settings is ours.

    `excess` need not be 0 where the smooth risk is least, so this does not make that loss consistent. In a class that
    is not locally ρ-consistent, such as softmax outputs with a large ρ, subtract the mean of `minimal_margin_risk`
    instead of the best risk, and leave out `gap`.

    Args:
        excess: The model's smooth risk, in the sum form, less the best adversarial margin risk in the class.
        rho: The lead ρ over a rival class that counts as safe.
        nu: The weight ν of the smooth term.
        tau: The comp-sum exponent τ ≥ 0, where 1 is the cross-entropy.
        auxiliary: Φ: "exponential", "logistic", "margin" or a NumPy function.
        squared: Whether the smooth term is squared.
        gap, zero_one_gap: As for `adversarial_bound`.

    Returns:
        The bound, in the common shape of `excess` and the gaps.

    Example:
        >>> round(im.theory.smooth_bound(0.1, rho=1, nu=1, tau=1), 3)
        0.144
    """
    nu = domain.positive(nu, "nu", "The corollaries need a smooth term: its weight ν")
    return _scaled(excess, kappa(rho=rho, nu=nu, tau=tau, auxiliary=auxiliary, squared=squared), gap, zero_one_gap)


def smallest_nu(
    *,
    n_classes: int,
    rho: float,
    form: str = "sum",
    lipschitz: float | None = None,
    pointwise: bool = True,
    tau: float = 0,
) -> float:
    """A ν from which a smooth loss with the plain norm is sure to be at least the adversarial margin loss.

        μ√(n−1)                                      the sum and constrained forms, as in the papers
        μ                                            the max and binary forms
        μ · max √U/(1 + U)^τ over 0 ≤ U ≤ n − 1      ADV-COMP-SUM at a given τ; for τ ≤ ½ no smaller ν will do

    The papers prove their corollaries from this pointwise bound. The corollaries' conclusion also holds from ν = μ.

    Args:
        n_classes: The number of classes n.
        rho: The lead ρ over a rival class that counts as safe.
        form: "sum", "constrained", "max" or "binary". ADV-COMP-SUM has the sum form.
        lipschitz: A custom ramp's Lipschitz constant μ. The default is 1/ρ.
        pointwise: If False, give μ where that is smaller.
        tau: ADV-COMP-SUM's τ. The default, 0, gives the papers' ν.

    Returns:
        That ν.

    Example:
        >>> im.theory.smallest_nu(n_classes=10, rho=1), round(im.theory.smallest_nu(n_classes=10, rho=1, tau=0.4), 3)
        (3.0, 1.194)
    """
    check_choice("form", form, SUMS_OVER_RIVALS)
    rivals, slope = float(domain.check_classes(n_classes)) - 1, 1 / domain.check_rho(rho)
    if lipschitz is not None:
        assumption = f"A ramp that falls from 1 to 0 on [0, ρ] has a Lipschitz constant of at least 1/ρ = {slope:.10g}"
        domain.assume(slope * (1 - 1e-12) <= lipschitz < math.inf, assumption, "lipschitz", lipschitz)
        slope = lipschitz
    tau = domain.check_tau(tau)
    assumption = "Only ADV-COMP-SUM has a τ above 0, and it is the sum form with no custom ramp"
    domain.assume(tau == 0 or (form == "sum" and lipschitz is None), assumption, "tau", tau)
    if not SUMS_OVER_RIVALS[form]:
        return slope
    steepest = rivals if tau <= 0.5 else min(rivals, 1 / (2 * tau - 1))  # the U at which the maximum lies
    needed = slope * math.sqrt(steepest) * (1 + steepest) ** -tau
    return needed if pointwise else min(needed, slope)


def squared_slack(*, n_classes: int, rho: float, nu: float, form: str = "sum", lipschitz: float | None = None) -> float:
    """A number c with adversarial margin loss ≤ squared smooth loss + c at every point.

    For the sum form it is (n−1)/(4νρ²). It follows from at ≤ νt² + a²/(4ν) with a = `smallest_nu`, and is not in the
    papers. The exponential and logistic auxiliaries also have a bound with no slack: see `squared_factor`.

    Args:
        n_classes: The number of classes n.
        rho: The lead ρ over a rival class that counts as safe.
        nu: The weight ν of the smooth term.
        form: "sum", "constrained", "max" or "binary". ADV-COMP-SUM has the sum form.
        lipschitz: A custom ramp's Lipschitz constant μ. The default is 1/ρ.

    Returns:
        The slack c.

    Example:
        >>> im.theory.squared_slack(n_classes=10, rho=1, nu=1.5)
        1.5
    """
    needed = smallest_nu(n_classes=n_classes, rho=rho, form=form, lipschitz=lipschitz)
    return needed**2 / (4 * domain.positive(nu, "nu", "This bound needs a smooth term: its weight ν"))


def squared_factor(*, rho: float, nu: float, auxiliary: str = "exponential") -> float:
    """A number c with squared smooth loss ≥ c × adversarial margin loss at every point.

        c = min_m Φ(m/ρ) + νm²

    It holds for the sum form, at every τ and for any number of classes, and is not in the papers.

    Args:
        rho: The lead ρ over a rival class that counts as safe.
        nu: The weight ν of the smooth term.
        auxiliary: Φ: "exponential" or "logistic".

    Returns:
        The factor c.

    Example:
        >>> round(im.theory.squared_factor(rho=0.5, nu=1.5), 2)
        0.68
    """
    check_choice("convex auxiliary", auxiliary, CONVEX)
    nu = domain.positive(nu, "nu", "This bound needs a smooth term: its weight ν")
    return kappa(rho=rho, nu=nu, tau=0, auxiliary=auxiliary, squared=True)


def kappa(*, rho: float, nu: float, tau: float, auxiliary: str | Function, squared: bool) -> float:
    """The least smooth loss of an example that can be attacked, whose lead m over some rival must vanish. ν > 0."""
    function, rho, tau = auxiliary_function(auxiliary), domain.check_rho(rho), domain.check_tau(tau)
    power = 2 if squared else 1

    def loss(lead: Array) -> Array:
        return phi_of_log(np.log1p(function(lead / rho)), tau) + nu * lead**power

    # The loss need not be convex, so scan first. Past the last lead, the smooth term alone exceeds the loss at 0.
    farthest = nu ** (-1 / power)
    leads = np.union1d([0, rho], np.geomspace(1e-9 * min(rho, farthest), farthest, 4000))
    values = loss(leads)
    best = int(values.argmin())
    cell = leads[max(best - 1, 0)], leads[min(best + 1, len(leads) - 1)]
    return float(min(values[best], minimize_scalar(loss, bounds=cell, options={"xatol": 1e-12 * cell[1]}).fun))


def _scaled(excess: ArrayLike, divisor: float, gap: ArrayLike, zero_one_gap: ArrayLike) -> Values:
    surrogate_gap, target_gap = domain.check_gaps(gap, zero_one_gap)
    regret = domain.non_negative(excess, "excess", "An excess risk") + surrogate_gap
    return domain.unwrap(regret / divisor - target_gap)
