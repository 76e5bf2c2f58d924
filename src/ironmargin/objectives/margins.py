"""The suprema that the papers' theorems are about: of the margin losses, and of the comp-sum losses above them."""

from dataclasses import dataclass

from torch import Tensor

from ironmargin.errors import check_choice
from ironmargin.losses.auxiliaries import EXPONENT_CAP, auxiliary
from ironmargin.losses.comp_sums import each_comp_sum, phi_tau
from ironmargin.losses.scores import differences, margin
from ironmargin.losses.soft_labels import takes_probabilities
from ironmargin.objectives.base import Objective
from ironmargin.settings import check_number

# The weight on the margin in the attack's score. A sign step needs only a direction, so it can be this small.
_LEAK = 1e-3


@dataclass(frozen=True, kw_only=True)
class _Supremum(Objective):
    tau: float = 1.0
    rho: float = 1.0
    scores: str = "logits"

    uses_clean_logits = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tau", self.tau, at_least=0)
        check_number("rho", self.rho, above=0)
        check_choice("scores", self.scores, ("softmax", "logits"))

    def _scaled(self, logits: Tensor) -> Tensor:
        return (logits.softmax(1) if self.scores == "softmax" else logits) / self.rho

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))

    def _settings(self) -> str:
        return f"τ = {self.tau:g}, ρ = {self.rho:g}, {'softmax outputs' if self.scores == 'softmax' else 'logits'}"


@dataclass(frozen=True, kw_only=True)
class SupMargin(_Supremum):
    """The adversarial margin loss: sup Φ^τ(Σ_{j≠y} clamp(1 − Δ_j(x′)/ρ, 0, 1)), with Δ_j = h_y − h_j.

    It has the papers' H-consistency bound (Mao, Mohri and Zhong 2023, Theorem 6). A rival that wins gives no gradient,
    so use it to fine-tune a trained model: from random weights it tends to predict only a class or two.

    Args:
        threat: The set around each input that the supremum is over. The attack's options are those of `Objective`.
        tau: The exponent of Φ^τ. 0 gives the adversarial sum loss of Awasthi et al. (2023).
        rho: The lead over a rival that counts as safe.
        scores: What h is: "logits", or "softmax" for the softmax outputs.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss. The clean term is 0.

    Example:
        >>> im.SupMargin(im.Linf(8 / 255), tau=0)(model, x, y).backward()
    """

    _theory_name = "sup-margin"

    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        ramps = auxiliary("margin")(differences(self._scaled(adversarial_logits), y))
        return phi_tau(ramps.sum(1), tau=self.tau)

    def attack_score(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        # The loss is flat wherever every lead is above ρ or below 0, and an attack would stay where it started.
        return self.adversarial_loss(logits, adversarial_logits, y) - _LEAK * margin(adversarial_logits, y)

    def __str__(self) -> str:
        return f"the adversarial margin loss ({self._settings()})"


@dataclass(frozen=True, kw_only=True)
class SupCompSum(_Supremum):
    """The supremum of a comp-sum loss: sup Φ^τ(Σ_{j≠y} exp(−Δ_j(x′)/ρ)), with Δ_j = h_y − h_j.

    With the defaults it is PGD adversarial training. For τ < 1 it continues linearly once its slope reaches e^20.

    Args:
        threat: The set around each input that the supremum is over. The attack's options are those of `Objective`.
        tau: 0 is the sum-exponential loss, 1 the cross-entropy and 2 the mean absolute error.
        rho: What the scores are divided by.
        scores: What h is: "logits", or "softmax" for the softmax outputs.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss. The clean term is 0.

    Example:
        >>> im.SupCompSum(im.Linf(8 / 255), tau=1.5)(model, x, y).backward()
    """

    _theory_name = "sup-comp-sum"

    @takes_probabilities
    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        return each_comp_sum(self._scaled(adversarial_logits), y, tau=self.tau, exponent_cap=EXPONENT_CAP)

    def __str__(self) -> str:
        return f"the supremum of the comp-sum loss ({self._settings()})"
