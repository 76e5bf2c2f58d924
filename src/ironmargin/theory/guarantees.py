"""Which theorem covers an objective's settings, or why none does and which settings nearby are covered."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ironmargin.errors import InputError, check_choice, unknown_name
from ironmargin.theory import domain
from ironmargin.theory.adversarial_bounds import kappa, smallest_nu
from ironmargin.theory.auxiliaries import auxiliary_function

# The objectives' options and defaults. This package may not import them, so a test keeps the two in step.
_SMOOTH = {"rho": 0.5, "scores": "softmax", "squared": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "adv-comp-sum": {"tau": 0.4, "nu": 1.5, **_SMOOTH},
    "psal": {"form": "sum", "auxiliary": "logistic", "nu": 2.0, **_SMOOTH},
    "trades": {"beta": 6.0, "binary": False},
    "pgd-at": {"loss": None},
    "mart": {"beta": 5.0},
    "score": {"beta": 4.0},
    "standard": {"tau": 1.0},
}
WITHOUT_THEOREM = {
    "trades": "TRADES is not H-consistent: on two problems in the plane, its best linear classifier is not the most "
    "robust one (PSAL Theorems 4 and 5).",
    "pgd-at": "The supremum of a convex loss, such as the cross-entropy, is not H-consistent for the adversarial error "
    "(PSAL, section 3.1).",
    "mart": "Neither the PSAL nor the comp-sum paper analyses MART.",
    "score": "Neither the PSAL nor the comp-sum paper analyses SCORE.",
}
CUSTOM_LOSS = (
    "A custom loss cannot be checked here. Of the supremum forms, the papers cover only the margin losses of the sum "
    "and comp-sum families (PSAL Theorem 1, comp-sum Theorem 6)."
)
HARD_LABELS = "Label smoothing changes the loss, and the theorems are stated for the labels as they are."


@dataclass(frozen=True)
class Guarantee:
    """What the papers prove of an objective. It concerns the loss, and certifies no trained model.

    Attributes:
        covered: Whether the settings meet a theorem's assumptions.
        target: What the theorem bounds: "adversarial error", or "clean error" for standard training.
        theorem: The theorem that covers the settings, or None.
        reasons: Sentences: what the theorem says, or each assumption that fails.
        nearest: When not covered, the closest objective that is, as the ``objective`` section of a configuration.
        notes: Sentences on what holds all the same.
        factor: A number c with adversarial error ≤ c × loss on every example, or None if we know of none.
    """

    covered: bool
    target: str
    theorem: str | None
    reasons: tuple[str, ...]
    nearest: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    factor: float | None = None

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        if self.covered:
            return f"{self.theorem} covers these settings, for the {self.target}."
        return f"No theorem of the papers covers these settings for the {self.target}."

    def to_dict(self) -> dict[str, Any]:
        """The attributes and the summary, ready for JSON."""
        return {"summary": self.summary, **asdict(self), "reasons": list(self.reasons), "notes": list(self.notes)}

    def __str__(self) -> str:
        lines = [self.summary, *(f"  - {reason}" for reason in self.reasons)]
        if self.nearest:
            options = ", ".join(f"{key}={value}" for key, value in self.nearest.items() if key != "name")
            lines.append(f"Nearest covered settings: {self.nearest['name']} with {options}.")
        return "\n".join([*lines, *self.notes])


def guarantee(objective: str, *, n_classes: int, lipschitz: float | None = None, **options: Any) -> Guarantee:
    """Say whether a theorem covers the objective of this name, with these constructor options, on ``n_classes``.

    Options that are left out take the constructor's defaults. The ``attack_*`` options are ignored, because the
    theorems assume the exact supremum. ``lipschitz`` is the Lipschitz constant of a callable PSAL auxiliary.
    """
    n_classes = int(domain.check_classes(n_classes))
    settings = _settings(objective, options)
    if objective in WITHOUT_THEOREM:
        nearest = _nearest("adv-comp-sum", _settings("adv-comp-sum", {}), n_classes, None)
        reason = CUSTOM_LOSS if settings.get("loss") else WITHOUT_THEOREM[objective]
        return Guarantee(False, "adversarial error", None, (reason,), nearest)
    if objective == "standard":
        return _standard(settings)
    return _smooth(objective, settings, n_classes, lipschitz)


def _settings(objective: str, options: dict[str, Any]) -> dict[str, Any]:
    check_choice("objective", objective, DEFAULTS)
    settings = DEFAULTS[objective] | {"label_smoothing": 0.0}
    for key, value in options.items():
        if key in settings:
            settings[key] = value
        elif not key.startswith("attack_"):
            raise unknown_name(f"option of {objective}", key, settings)
    if settings.get("squared") not in (None, True, False):
        raise InputError(f"squared must be true or false, not {settings['squared']!r}.")
    return settings


def _standard(settings: dict[str, Any]) -> Guarantee:
    tau = domain.check_tau(settings["tau"])
    notes = ("Standard training has no guarantee for the adversarial error.",)
    if settings["label_smoothing"]:
        nearest = {"name": "standard", "tau": tau, "label_smoothing": 0.0}
        return Guarantee(False, "clean error", None, (HARD_LABELS,), nearest, notes)
    reason = (
        f"In a symmetric, complete class, the clean 0/1 regret is at most Γ_τ of the comp-sum regret. At τ = {tau:g} "
        f"that bound falls {'in proportion to' if tau >= 2 else 'as the square root of'} the comp-sum regret."
    )
    return Guarantee(True, "clean error", "Comp-sum Theorem 1", (reason,), None, notes)


def _smooth(objective: str, settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> Guarantee:
    settings = settings | {"rho": domain.check_rho(settings["rho"]), "nu": domain.check_nu(settings["nu"])}
    auxiliary = settings.get("auxiliary", "exponential")
    check_choice("kind of scores", settings["scores"], ("softmax", "logits"))
    if settings.get("form") == "binary" and n_classes != 2:
        raise InputError(f'The binary form assumes 2 classes, but n_classes is {n_classes}. Use form="sum".')
    if lipschitz is not None and not callable(auxiliary):
        raise InputError("lipschitz describes a callable auxiliary. The named ones are compared with slope 1/ρ.")
    tau = domain.check_tau(settings.get("tau", 0))

    factor = None
    # A callable may be written for tensors, so it is never called here.
    if not callable(auxiliary):
        auxiliary_function(auxiliary)
        if settings["nu"] > 0 and not settings["label_smoothing"]:
            rho, nu, squared = settings["rho"], settings["nu"], settings["squared"]
            factor = 1 / kappa(rho=rho, nu=nu, tau=tau, auxiliary=auxiliary, squared=squared)

    reasons = tuple(_unmet_assumptions(settings, n_classes, lipschitz))
    if reasons:
        notes = []
        if factor is not None:
            notes.append(
                f"A weaker bound that is not in the papers holds all the same: on every example, the adversarial "
                f"error is at most {factor:.4g} times this loss, taken at its exact supremum."
            )
        nearest = _nearest(objective, settings, n_classes, lipschitz)
        return Guarantee(False, "adversarial error", None, reasons, nearest, tuple(notes), factor)
    factor = factor or 1.0
    statement = (
        f"In a symmetric, locally ρ-consistent class, the adversarial 0/1 regret is at most {factor:.4g} times the "
        "amount by which this loss exceeds the least adversarial margin loss."
    )
    theorem = "PSAL Corollary 2" if objective == "psal" else "Comp-sum Corollary 1"
    caveat = "The theorem takes the exact supremum over the ball, which a training attack only approaches from below."
    return Guarantee(True, "adversarial error", theorem, (statement,), None, (caveat,), factor)


def _unmet_assumptions(settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> Iterator[str]:
    form, rho, nu = settings.get("form", "sum"), settings["rho"], settings["nu"]
    needed = smallest_nu(n_classes=n_classes, rho=rho, form=form, lipschitz=lipschitz)
    if not _is_sum_loss(form, n_classes):
        yield f"PSAL proves its bound for the sum form only, not for the {form} form."
    if callable(settings.get("auxiliary")) and lipschitz is None:
        yield "The ν that a custom ramp needs depends on its Lipschitz constant, which was not given (lipschitz=)."
    if settings["squared"]:
        yield "The smooth term is squared. The proofs need the plain norm: near 0 its square is too small for every ν."
    if nu < needed * (1 - 1e-12):
        reason = (
            f"ν = {nu:g} is too small for the pointwise bound that the proofs rest on: with {n_classes} classes and "
            f"ρ = {rho:g}, it needs ν ≥ {_round_up(needed):g}."
        )
        enough = smallest_nu(n_classes=n_classes, rho=rho, form=form, lipschitz=lipschitz, pointwise=False)
        if enough < needed and form == "sum":
            reason += f" With the plain norm, their conclusion still holds from ν ≥ {_round_up(enough):g}."
        yield reason
    if settings["scores"] == "softmax" and rho >= softmax_limit(n_classes):
        yield (
            f"Softmax outputs are not locally ρ-consistent at ρ = {rho:g}: {n_classes} probabilities can all lie ρ "
            f"apart only if ρ < {softmax_limit(n_classes):.3g}. Logits have no such limit."
        )
    if settings["label_smoothing"]:
        yield HARD_LABELS


def softmax_limit(n_classes: int) -> float:
    """Positive numbers that are pairwise ρ apart sum to more than ρ n(n−1)/2, and probabilities sum to 1."""
    return 2 / (n_classes * (n_classes - 1))


def _is_sum_loss(form: str, n_classes: int) -> bool:
    return form == "sum" or (n_classes == 2 and form in ("max", "binary"))


def _nearest(objective: str, settings: dict[str, Any], n_classes: int, lipschitz: float | None) -> dict[str, Any]:
    nearest = {"name": objective, **settings, "squared": False, "label_smoothing": 0.0}
    if "form" in nearest and not _is_sum_loss(nearest["form"], n_classes):
        nearest["form"] = "sum"
    if callable(nearest.get("auxiliary")):
        nearest["auxiliary"], lipschitz = "margin", None  # a configuration cannot hold a function
    # Shrinking ρ instead would multiply the ν that is needed by about n²/2.
    if nearest["rho"] >= softmax_limit(n_classes):
        nearest["scores"] = "logits"
    needed = smallest_nu(n_classes=n_classes, rho=nearest["rho"], form=nearest.get("form", "sum"), lipschitz=lipschitz)
    nearest["nu"] = max(nearest["nu"], _round_up(needed))
    if not settings["label_smoothing"]:
        del nearest["label_smoothing"]
    return nearest


def _round_up(value: float) -> float:
    """To three significant digits, so that the number shown is itself large enough."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.ceil(value / unit * (1 - 1e-13)) * unit:.3g}")
