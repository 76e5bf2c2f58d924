"""The papers' theorems as NumPy functions: bounds, conditional risks, counterexamples and what covers an objective.

"Comp-sum" is Mao, Mohri and Zhong, *Cross-Entropy Loss Functions: Theoretical Analysis and Applications* (2023).
"PSAL" is Awasthi, Mao, Mohri and Zhong, *Theoretically Grounded Loss Functions and Algorithms for Adversarial
Robustness* (AISTATS 2023). Nothing here loads PyTorch.

A risk is an expected loss, and a class is a set of models. A conditional risk is the risk at one input, over its label.
A regret is how far a conditional risk is above the least that any model of the class has at that input. The 0/1 loss is
the classification error. An argument outside a theorem's assumptions raises `InputError`, which names the assumption.
"""

from ironmargin.theory.adversarial_bounds import (
    adversarial_bound,
    smallest_nu,
    smooth_bound,
    squared_factor,
    squared_slack,
)
from ironmargin.theory.adversarial_risks import (
    adversarial_error,
    local_rho,
    margin_risk,
    minimal_margin_risk,
    smooth_risk,
)
from ironmargin.theory.counterexamples import Circle, FourPoints
from ironmargin.theory.guarantees import guarantee
from ironmargin.theory.learning import estimate_rademacher, learning_bound, linear_complexity
from ironmargin.theory.linear import linear_margins, linear_risk
from ironmargin.theory.realizability import is_realizable
from ironmargin.theory.risks import (
    conditional_regret,
    conditional_risk,
    gap_bound,
    minimal_risk,
    minimizability_gap,
    zero_one_regret,
)
from ironmargin.theory.statement import Guarantee
from ironmargin.theory.transforms import inverse_transform, phi, tight_example, transform, zero_one_bound

__all__ = [
    "Circle",
    "FourPoints",
    "Guarantee",
    "adversarial_bound",
    "adversarial_error",
    "conditional_regret",
    "conditional_risk",
    "estimate_rademacher",
    "gap_bound",
    "guarantee",
    "inverse_transform",
    "is_realizable",
    "learning_bound",
    "linear_complexity",
    "linear_margins",
    "linear_risk",
    "local_rho",
    "margin_risk",
    "minimal_margin_risk",
    "minimal_risk",
    "minimizability_gap",
    "phi",
    "smallest_nu",
    "smooth_bound",
    "smooth_risk",
    "squared_factor",
    "squared_slack",
    "tight_example",
    "transform",
    "zero_one_bound",
    "zero_one_regret",
]
