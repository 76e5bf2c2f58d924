"""Train classifiers to withstand adversarial perturbations, and measure how robust they are."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ironmargin.lazy import lazy_exports

__version__ = "0.2.0"

# OpenMP's threads spin 300,000 times before they sleep. When other programs hold the cores, that spinning keeps the
# awaited thread from running, and a small model takes tens of times as long. It is read once, as torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

if TYPE_CHECKING:
    from ironmargin import attacks, losses, theory
    from ironmargin.auditing import Audit
    from ironmargin.auditing.in_python import audit
    from ironmargin.certification import Proof, Smoothed, certify
    from ironmargin.comparison import Comparison, compare
    from ironmargin.data.corruptions import corrupt
    from ironmargin.errors import DivergenceError, InputError, IronmarginWarning
    from ironmargin.evaluation import Evaluation, evaluate
    from ironmargin.evaluation.corrupted import evaluate_corruptions
    from ironmargin.evaluation.profile_record import Profile
    from ironmargin.evaluation.profiler import profile
    from ironmargin.losses import CompSumLoss
    from ironmargin.models import Normalized
    from ironmargin.objectives import (
        MART,
        PSAL,
        SCORE,
        TRADES,
        AdvCompSum,
        AdversarialTraining,
        Certified,
        Context,
        GaussianNoise,
        Objective,
        Standard,
        SupCompSum,
        SupMargin,
        Terms,
    )
    from ironmargin.preparing.load import load
    from ironmargin.tabular.rules import table_threat
    from ironmargin.threats import L1, L2, Linf, Lp, Patch, Spatial, Threat, Union
    from ironmargin.verification import Verification, verify
    from ironmargin.workflows.train import Run, train

__all__ = [
    "L1",
    "L2",
    "MART",
    "PSAL",
    "SCORE",
    "TRADES",
    "AdvCompSum",
    "AdversarialTraining",
    "Audit",
    "Certified",
    "CompSumLoss",
    "Comparison",
    "Context",
    "DivergenceError",
    "Evaluation",
    "GaussianNoise",
    "InputError",
    "IronmarginWarning",
    "Linf",
    "Lp",
    "Normalized",
    "Objective",
    "Patch",
    "Profile",
    "Proof",
    "Run",
    "Smoothed",
    "Spatial",
    "Standard",
    "SupCompSum",
    "SupMargin",
    "Terms",
    "Threat",
    "Union",
    "Verification",
    "attacks",
    "audit",
    "certify",
    "compare",
    "corrupt",
    "evaluate",
    "evaluate_corruptions",
    "load",
    "losses",
    "profile",
    "table_threat",
    "theory",
    "train",
    "verify",
]

_SUBPACKAGES = ("attacks", "losses", "theory")
_EXPORTS = {
    "auditing": "Audit",
    "auditing.in_python": "audit",
    "certification": "Proof Smoothed certify",
    "verification": "Verification verify",
    "comparison": "Comparison compare",
    "data.corruptions": "corrupt",
    "tabular.rules": "table_threat",
    "errors": "DivergenceError InputError IronmarginWarning",
    "evaluation": "Evaluation evaluate",
    "evaluation.corrupted": "evaluate_corruptions",
    "evaluation.profile_record": "Profile",
    "evaluation.profiler": "profile",
    "losses": "CompSumLoss",
    "models": "Normalized",
    "objectives": "MART PSAL SCORE TRADES AdvCompSum AdversarialTraining Context Objective Standard Terms",
    "objectives.certified": "Certified",
    "objectives.margins": "SupCompSum SupMargin",
    "objectives.noise": "GaussianNoise",
    "threats": "L1 L2 Linf Lp Patch Spatial Threat Union",
    "preparing.load": "load",
    "workflows.train": "Run train",
}


def __getattr__(name: str) -> Any:
    return import_module(f"{__name__}.{name}") if name in _SUBPACKAGES else lazy_exports(__name__, _EXPORTS)(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
