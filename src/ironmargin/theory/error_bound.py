"""Our error bound: adversarial error ≤ factor × loss on every example, in any class, and the least that this can be.

`settings` holds all of an objective's options, with its "tau" and "auxiliary". A loss with no "nu" among them is the
supremum of its clean loss.
"""

from typing import Any

import numpy as np
from scipy.special import entr

from ironmargin.theory.adversarial_bounds import kappa
from ironmargin.theory.adversarial_risks import minimal_margin_risk
from ironmargin.theory.auxiliaries import auxiliary_function
from ironmargin.theory.risks import minimal_risk
from ironmargin.theory.transforms import phi


def label_share(settings: dict[str, Any], n_classes: int) -> float:
    """The weight that label smoothing leaves on the true label. The other labels' losses only add to the total."""
    return 1 - settings["label_smoothing"] + settings["label_smoothing"] / n_classes


def error_factor(settings: dict[str, Any], n_classes: int) -> float | None:
    """1 over the least loss of an example that can be attacked, or None if that may be 0."""
    if "nu" not in settings:
        least = phi(1, tau=settings["tau"])
    # A callable may be written for tensors, so it is never called here.
    elif settings["nu"] == 0 or callable(settings["auxiliary"]):
        return None
    else:
        least = kappa(**{key: settings[key] for key in ("rho", "nu", "tau", "auxiliary", "squared")})
    return 1 / (least * label_share(settings, n_classes))


def excess_bound(settings: dict[str, Any], n_classes: int) -> dict[str, float]:
    """A `Guarantee`'s `excess_factor` and `least_loss`, if the loss is the supremum of a smoothed cross-entropy.

    That loss is the smoothed label's entropy plus a KL divergence, which a mistake makes at least that of a tie.
    """
    kind = settings["tau"], settings["auxiliary"], settings["scores"]  # on softmax outputs it could not reach 0
    is_cross_entropy = "nu" not in settings and kind == (1, "exponential", "logits")
    if not (is_cross_entropy and 0 < settings["label_smoothing"] < 1):
        return {}
    label, rival = label_share(settings, n_classes), settings["label_smoothing"] / n_classes
    tie = 2 * entr((label + rival) / 2) - entr(label) - entr(rival)
    return {"excess_factor": float(1 / tie), "least_loss": float(entr(label) + (n_classes - 1) * entr(rival))}


def loss_floor(settings: dict[str, Any], n_classes: int) -> float:
    """A number that no scores take the clean loss below. Without label smoothing, it is a perfect classifier's loss."""
    form, tau, share = settings.get("form", "sum"), settings["tau"], label_share(settings, n_classes)
    floors = [0.0]
    if settings["scores"] == "softmax":
        # All of the probability on the label makes every lead as long as it can be.
        lead = 1 / n_classes if form == "constrained" else 1
        rivals = n_classes - 1 if form in ("sum", "constrained") else 1
        each = auxiliary_function(settings["auxiliary"])(np.array(lead / settings["rho"]))
        floors.append(share * phi(rivals * each, tau=tau))
    if settings["label_smoothing"] and form == "sum":
        labels = np.append(share, np.full(n_classes - 1, settings["label_smoothing"] / n_classes))
        floors.append(minimal_margin_risk(labels, tau=tau))
        if settings["auxiliary"] == "exponential":
            floors.append(minimal_risk(labels, tau=tau))
    return max(floors)
