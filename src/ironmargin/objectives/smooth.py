"""The papers' smooth adversarial losses: a clean loss, plus ν times how far an attack can move the scores."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ironmargin.errors import InputError, check_choice
from ironmargin.losses import auxiliaries
from ironmargin.losses.auxiliaries import EXPONENT_CAP, Auxiliary, capped_exponential
from ironmargin.losses.comp_sums import each_comp_sum
from ironmargin.losses.scores import centred_rivals, differences, margin
from ironmargin.objectives.base import Objective
from ironmargin.settings import check_flag, check_number


@dataclass(frozen=True, kw_only=True)
class _Smooth(Objective):
    rho: float = 0.5  # the papers' 1 learns slowly with many classes
    nu: float
    scores: str = "softmax"
    squared: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rho", self.rho, above=0)
        check_number("nu", self.nu, at_least=0)
        check_choice("scores", self.scores, ("softmax", "logits"))
        check_flag("squared", self.squared)

    def _h(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.scores == "softmax" else logits

    @abstractmethod
    def _movement(self, before: Tensor, after: Tensor, y: Tensor) -> Tensor:
        """The vector, [B, k], whose length is the smooth term."""

    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        movement = self._movement(self._h(logits), self._h(adversarial_logits), y)
        # vector_norm's gradient at 0 is 0, where a square root's would be NaN.
        return self.nu * (movement.square().sum(1) if self.squared else torch.linalg.vector_norm(movement, dim=1))

    def _settings(self) -> str:
        scores = "softmax outputs" if self.scores == "softmax" else "logits"
        return f"ρ = {self.rho:g}, ν = {self.nu:g}, {scores}, {'squared' if self.squared else 'plain'} norm"


@dataclass(frozen=True, kw_only=True)
class AdvCompSum(_Smooth):
    """ADV-COMP-SUM (Mao, Mohri and Zhong 2023): comp_sum(h(x)/ρ, y) + ν · sup ‖Δ(x′) − Δ(x)‖₂².

    Δ holds the n − 1 differences h_y − h_j. h is the softmax outputs, or with scores="logits" the logits;
    squared=False takes the plain norm. For τ < 1 the clean loss continues linearly once its slope reaches e^20.
    Shapes and the attack's options are those of `Objective`.
    """

    nu: float = 1.5
    tau: float = 0.4

    _theory_name = "adv-comp-sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tau", self.tau, at_least=0)

    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return each_comp_sum(self._h(logits) / self.rho, y, tau=self.tau, exponent_cap=EXPONENT_CAP)

    def _movement(self, before: Tensor, after: Tensor, y: Tensor) -> Tensor:
        return differences(after - before, y)

    def __str__(self) -> str:
        return f"ADV-COMP-SUM (τ = {self.tau:g}, {self._settings()})"


@dataclass(frozen=True, kw_only=True)
class PSAL(_Smooth):
    """PSAL (Awasthi, Mao, Mohri and Zhong 2023), with Δ_j = h_y − h_j, the margin m = min Δ and an auxiliary Φ.

    form="sum":          Σ_j Φ(Δ_j) + ν · sup ‖Δ(x′) − Δ(x)‖₂²
    form="max":          Φ(m) + ν · (m(x) − inf m(x′))²
    form="binary":       the max form for one logit (or two), where m = ±h, or ±tanh(h/2) on softmax outputs
    form="constrained":  Σ_{j≠y} Φ(−h̄_j) + ν · sup ‖h̄(x′) − h̄(x)‖₂², h̄ the centred scores without entry y

    h is the softmax outputs, or with scores="logits" the logits; squared=False drops the square. `auxiliary` is as in
    `losses.auxiliary`; the exponential one continues linearly past e^20. Shapes and the attack's options are those of
    `Objective`.
    """

    nu: float = 2.0
    form: str = "sum"
    auxiliary: str | Auxiliary = "logistic"

    _theory_name = "psal"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("form", self.form, ("sum", "max", "constrained", "binary"))
        auxiliaries.auxiliary(self.auxiliary)

    def _margins(self, h: Tensor, y: Tensor) -> Tensor:
        """What Φ is applied to and summed over, [B, k]."""
        if self.form == "sum":
            return differences(h, y)
        if self.form == "constrained":
            return -centred_rivals(h, y)
        if self.form == "binary" and h.shape[1] != 2:
            raise InputError(f'PSAL\'s binary form needs two classes, not {h.shape[1]}. Use form="max" or "sum".')
        return margin(h, y).unsqueeze(1)

    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        shape = capped_exponential if self.auxiliary == "exponential" else self.auxiliary
        return auxiliaries.auxiliary(shape, rho=self.rho)(self._margins(self._h(logits), y)).sum(1)

    def _movement(self, before: Tensor, after: Tensor, y: Tensor) -> Tensor:
        if self.form in ("sum", "constrained"):
            return self._margins(after - before, y)
        # x is in its own ball, so the infimum is never above m(x).
        return (self._margins(before, y) - self._margins(after, y)).relu()

    def attack_score(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        if self.form in ("sum", "constrained"):
            return self.adversarial_loss(logits, adversarial_logits, y)
        # The term is flat wherever the margin has risen, which half of all random starts do.
        return -margin(self._h(adversarial_logits), y)

    def __str__(self) -> str:
        auxiliary = self.auxiliary if isinstance(self.auxiliary, str) else "custom"
        return f"PSAL ({self.form} form, {auxiliary} auxiliary, {self._settings()})"
