"""Attacks as functions of (model, x, y, threat) that give adversarial inputs.

All keep one contract. The result is a new tensor, in the threat's set around x. An example that the model already
gets wrong comes back as it is. The model runs in eval mode and float32, and is handed back unchanged. Randomness
comes from `generator` alone, which defaults to seed 0. A model that would mislead the attack gets the warning that
`evaluate` gives.
"""

from ironmargin.attacks.apgd import apgd
from ironmargin.attacks.distance import distance
from ironmargin.attacks.fab import fab
from ironmargin.attacks.pgd import fgsm, pgd
from ironmargin.attacks.square import square

__all__ = ["apgd", "distance", "fab", "fgsm", "pgd", "square"]
