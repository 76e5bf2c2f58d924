"""Training with no adversary."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ironmargin.losses.auxiliaries import EXPONENT_CAP
from ironmargin.losses.comp_sums import each_comp_sum
from ironmargin.losses.soft_labels import takes_probabilities
from ironmargin.objectives.base import Objective
from ironmargin.settings import check_number
from ironmargin.threats import Linf, Threat

_NO_THREAT = Linf(0, bounds=None)


@dataclass(frozen=True)
class Standard(Objective):
    """Ordinary training, with no attack.

        loss(x, y) = comp_sum(h(x), y)

    Args:
        threat: Ignored, as the attack's options are. It takes them so that it can stand in for any other objective.
        tau: The comp-sum loss's τ, where 1 is cross-entropy. Below 1 it continues linearly once its slope reaches e^20.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss.

    Example:
        >>> torch.allclose(im.Standard()(model, x, y), torch.nn.functional.cross_entropy(model(x), y))
        True
    """

    threat: Threat = _NO_THREAT
    _: KW_ONLY
    tau: float = 1.0

    is_adversarial = False
    uses_clean_logits = False  # its one pass serves as both
    _theory_name = "standard"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tau", self.tau, at_least=0)

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return each_comp_sum(logits, y, tau=self.tau, exponent_cap=EXPONENT_CAP)

    def __str__(self) -> str:
        return f"standard training (τ = {self.tau:g})"
