"""The assumptions of the papers' adversarial theorems: which ones a loss fails, and the least change that meets them.

`settings` holds all of an objective's options. A loss with no "nu" among them has no smooth term.
"""

import math
from collections.abc import Iterator
from typing import Any

from ironmargin.theory.adversarial_bounds import smallest_nu

HARD_LABELS = "Label smoothing changes the loss, and the theorems are stated for the labels as they are."


def unmet_assumptions(settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> Iterator[str]:
    """A sentence for each assumption that fails."""
    form, rho = settings.get("form", "sum"), settings["rho"]
    if not is_sum_loss(form, n_classes):
        yield f"PSAL proves its bound for the sum form only, not for the {form} form."
    if callable(settings.get("auxiliary")) and lipschitz is None:
        yield "The ν that a custom ramp needs depends on its Lipschitz constant, which was not given (lipschitz=)."
    if settings.get("squared"):
        yield "The smooth term is squared, and the papers' proofs need the plain norm."
    if "nu" in settings and settings["nu"] < _needed_nu(settings, n_classes, lipschitz) * (1 - 1e-12):
        yield _small_nu(settings, n_classes, lipschitz)
    if settings["scores"] == "softmax" and rho >= softmax_limit(n_classes):
        yield (
            f"The proofs need scores that can all lie ρ = {rho:g} apart. These are softmax outputs, and {n_classes} "
            f"probabilities can do that only if ρ < {softmax_limit(n_classes):.3g}. Logits have no such limit."
        )
    if settings["label_smoothing"]:
        yield HARD_LABELS


def nearest_covered(name: str, settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> dict[str, Any]:
    """The `objective` section of a configuration that meets every assumption, and changes nothing else."""
    nearest = {"name": name, **settings, "label_smoothing": 0.0}
    if not settings["label_smoothing"]:
        del nearest["label_smoothing"]
    # Shrinking ρ instead would multiply the ν that is needed by about n²/2.
    if "rho" in nearest and nearest["rho"] >= softmax_limit(n_classes):
        nearest["scores"] = "logits"
    if "nu" not in nearest:
        return nearest
    if "form" in nearest and not is_sum_loss(nearest["form"], n_classes):
        nearest["form"] = "sum"
    if callable(nearest.get("auxiliary")):
        nearest["auxiliary"], lipschitz = "margin", None  # a configuration cannot hold a function
    return nearest | {"squared": False, "nu": max(nearest["nu"], _round_up(_needed_nu(nearest, n_classes, lipschitz)))}


def softmax_limit(n_classes: int) -> float:
    """Positive numbers that are pairwise ρ apart sum to more than ρ n(n−1)/2, and probabilities sum to 1."""
    return 2 / (n_classes * (n_classes - 1))


def is_sum_loss(form: str, n_classes: int) -> bool:
    return form == "sum" or (n_classes == 2 and form in ("max", "binary"))


def _needed_nu(settings: dict[str, Any], n_classes: int, lipschitz: float | None, *, pointwise: bool = True) -> float:
    shape = {"rho": settings["rho"], "form": settings.get("form", "sum"), "tau": settings.get("tau", 0)}
    return smallest_nu(n_classes=n_classes, lipschitz=lipschitz, pointwise=pointwise, **shape)


def _small_nu(settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> str:
    needed = _needed_nu(settings, n_classes, lipschitz)
    printed = _needed_nu(settings | {"tau": 0}, n_classes, lipschitz)
    enough = _needed_nu(settings, n_classes, lipschitz, pointwise=False)
    # The threshold is the plain norm's, and says nothing of a ν that weighs the square.
    if settings["squared"]:
        reason = "With the plain norm, the proofs would need"
    else:
        reason = f"ν = {settings['nu']:g} is too small for the proofs, which need"
    reason += f" ν ≥ {_round_up(needed):g} for {n_classes} classes and ρ = {settings['rho']:g}"
    if needed < printed:
        reason += f" (the papers ask for ν ≥ {_round_up(printed):g})"
    if enough < needed and settings.get("form", "sum") == "sum":
        return f"{reason}. By another proof, the same bound already holds from ν = {_round_up(enough):g}."
    return f"{reason}."


def _round_up(value: float) -> float:
    """To three significant digits, so that the number shown is itself large enough."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.ceil(value / unit * (1 - 1e-13)) * unit:.3g}")
