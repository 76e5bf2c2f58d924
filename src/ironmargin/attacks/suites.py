"""The evaluation protocols, as sequences of attacks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ironmargin.attacks import fast
from ironmargin.attacks.apgd import search_apgd
from ironmargin.attacks.fab import search_fab
from ironmargin.attacks.pgd import PGD40_RATES, pgd40_rule, search_pgd40
from ironmargin.attacks.scores import DLR_CLASSES
from ironmargin.attacks.search import Search
from ironmargin.attacks.square import search_square
from ironmargin.attacks.target import Target
from ironmargin.errors import check_choice
from ironmargin.threats import Threat
from ironmargin.threats.lp import require_standard

PROTOCOLS = ("pgd40", "fast", "autoattack")
GRADIENT_SAMPLES = 20  # for a random model


@dataclass(frozen=True)
class Stage:
    """One attack of a protocol."""

    name: str
    attack: Callable[[Search], None]
    budget: dict[str, Any]
    uses_gradients: bool = True

    def run(
        self, target: Target, x: Tensor, y: Tensor, threat: Threat, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Attack correctly classified examples. Gives inputs like x, and [B] of bool for those that fool the model."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            search = Search(target, x, y, threat, generator)
            if len(x) and threat.eps > 0:
                self.attack(search)
            return search.x_adv, search.found


@dataclass(frozen=True)
class Suite:
    """A protocol's stages, each for the survivors of those before. Its `Target` needs `gradient_samples`."""

    stages: tuple[Stage, ...]
    notes: tuple[str, ...]
    gradient_samples: int

    @property
    def budget(self) -> dict[str, Any]:
        """What each stage may spend on an example, as JSON values."""
        samples = {"gradient_samples": self.gradient_samples} if self.gradient_samples > 1 else {}
        return {stage.name: stage.budget | samples for stage in self.stages}


def suite(protocol: str, threat: Threat, *, n_classes: int, random_model: bool = False) -> Suite:
    """The stages of "pgd40", "fast" or "autoattack" for this threat and model."""
    check_choice("protocol", protocol, PROTOCOLS)
    notes = []
    if protocol == "pgd40":
        stages = [
            Stage("pgd40", search_pgd40, {"steps": len(PGD40_RATES), "loss": "margin", "rule": pgd40_rule(threat)})
        ]
    elif protocol == "fast":
        stages = _fast(threat, random_model)
    else:
        require_standard(threat, "The autoattack protocol", "the fast protocol, which works for every threat")
        stages = _autoattack(threat, n_classes, random_model)
        if n_classes < DLR_CLASSES:
            notes.append(
                f"The DLR loss needs four classes and the model has {n_classes}, so APGD used the margin loss."
            )
    if random_model:
        notes.append(f"The model is random, so only gradient attacks ran, averaging {GRADIENT_SAMPLES} passes a step.")
    return Suite(tuple(stages), tuple(notes), GRADIENT_SAMPLES if random_model else 1)


def _fast(threat: Threat, random_model: bool) -> list[Stage]:
    margin = Stage("margin", fast.search_margins, fast.MARGIN_BUDGET)
    if random_model:  # FAB and Square cannot tell progress from noise
        return [margin]
    shares = fast.LINF_SHARES if threat.p == math.inf else fast.OTHER_SHARES
    square = Stage(
        "square", partial(fast.search_closest, shares=shares), fast.square_budget(shares), uses_gradients=False
    )
    return (
        [margin, square]
        if threat.p == math.inf
        else [margin, Stage("fab-t", fast.search_boundaries, fast.FAB_BUDGET), square]
    )


def _autoattack(threat: Threat, n_classes: int, random_model: bool) -> list[Stage]:
    def stage(name: str, attack: Callable[..., None], **budget: Any) -> Stage:
        return Stage(name, partial(attack, **budget), budget, uses_gradients=attack is not search_square)

    def apgd(name: str, loss: str, *, targets: int | None = None, restarts: int = 1) -> Stage:
        return stage(name, search_apgd, loss=loss, targets=targets, steps=100, restarts=restarts)

    ratio, sparse = "dlr" if n_classes >= DLR_CLASSES else "margin", threat.p == 1
    if random_model:
        return [apgd("apgd-ce", "cross-entropy"), apgd("apgd-dlr", ratio)]
    return [
        apgd("apgd-ce", "cross-entropy", restarts=5 if sparse else 1),
        apgd("apgd-t", ratio, targets=min(5 if sparse else 9, n_classes - 1)),
        stage("fab-t", search_fab, targets=min(9, n_classes - 1), steps=100),
        stage("square", search_square, queries=5000),
    ]
