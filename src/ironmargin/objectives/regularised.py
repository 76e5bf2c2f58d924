"""The baselines that weigh, by β, a divergence between the predictions at x and at x′."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ironmargin.errors import InputError
from ironmargin.losses.scores import is_label, probabilities
from ironmargin.losses.soft_labels import expected, takes_probabilities
from ironmargin.objectives.base import Objective, cross_entropy
from ironmargin.settings import check_flag, check_number


def _kl_divergence(logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    # In log space, where a probability that underflows contributes 0 and not 0 · ∞.
    log_p = logits.log_softmax(1)
    return (log_p.exp() * (log_p - adversarial_logits.log_softmax(1))).sum(1)


@dataclass(frozen=True, kw_only=True)
class _Regularised(Objective):
    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta", self.beta, at_least=0)

    def __str__(self) -> str:
        return f"{type(self).__name__} (β = {self.beta:g})"


@dataclass(frozen=True, kw_only=True)
class TRADES(_Regularised):
    """TRADES (Zhang et al. 2019): cross-entropy, plus how far an attack can move the softmax outputs p.

        loss(x, y) = −log p_y(x) + β · sup KL(p(x) ‖ p(x′))

    Args:
        threat: The set around each input that the supremum is over. The attack's options are those of `Objective`.
        beta: The weight β, which the paper calls 1/λ. More gives up clean accuracy for robustness.
        binary: Use the form for one logit h, φ(±h(x)) + sup φ(β · h(x) · h(x′)), with φ(t) = log(1 + e^(−t)).

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss.

    Example:
        >>> model, x, y = torch.nn.Linear(4, 3), torch.rand(6, 4), torch.arange(6) % 3
        >>> objective = im.TRADES(im.Linf(8 / 255), beta=6)
        >>> objective(model, x, y).backward()
    """

    binary: bool = False

    _theory_name = "trades"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("binary", self.binary)

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(logits, y)

    @takes_probabilities
    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        if not self.binary:
            return self.beta * _kl_divergence(logits, adversarial_logits)
        if logits.shape[1] != 2:
            raise InputError(f"Binary TRADES needs two classes, not {logits.shape[1]}. Leave `binary` off.")
        return -logsigmoid(self.beta * (logits.diff(dim=1) * adversarial_logits.diff(dim=1)).squeeze(1))

    def __str__(self) -> str:
        return f"binary {super().__str__()}" if self.binary else super().__str__()


@dataclass(frozen=True, kw_only=True)
class MART(_Regularised):
    """MART (Wang et al. 2020), which gives more weight to the examples that the model gets wrong.

        loss(x, y) = −log p_y(x′) − log(1 − max_{j≠y} p_j(x′)) + β · KL(p(x) ‖ p(x′)) · (1 − p_y(x))

    p holds the softmax outputs, and x′ maximises the cross-entropy. All of it depends on x′, so the clean term is 0.

    Args:
        threat: The set around each input that x′ comes from. The attack's options are those of `Objective`.
        beta: The weight β of the divergence.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss.

    Example:
        >>> model, x, y = torch.nn.Linear(4, 3), torch.rand(6, 4), torch.arange(6) % 3
        >>> objective = im.MART(im.Linf(8 / 255))
        >>> objective(model, x, y).backward()
    """

    beta: float = 5.0
    attack_maximises: str = "cross-entropy"

    _theory_name = "mart"

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))

    @takes_probabilities
    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        log_q, y = adversarial_logits.log_softmax(1), probabilities(y, logits)
        # The leading class is the rival of every label but itself, whose rival is the runner-up.
        first, second = (is_label(log_q, rank) for rank in log_q.topk(2, dim=1).indices.unbind(1))
        all_but_first, all_but_second = (log_q.masked_fill(c, -math.inf).logsumexp(1, True) for c in (first, second))
        boosted = expected(y, -log_q - torch.where(first, all_but_second, all_but_first))
        doubt = expected(y, 1 - logits.softmax(1))
        return boosted + self.beta * _kl_divergence(logits, adversarial_logits) * doubt


@dataclass(frozen=True, kw_only=True)
class SCORE(_Regularised):
    """SCORE (Pang et al. 2022): TRADES with squared distances between the softmax outputs p.

        loss(x, y) = ‖p(x) − onehot(y)‖₂² + β · sup ‖p(x′) − p(x)‖₂²

    Args:
        threat: The set around each input that the supremum is over. The attack's options are those of `Objective`.
        beta: The weight β. More gives up clean accuracy for robustness.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss.

    Example:
        >>> model, x, y = torch.nn.Linear(4, 3), torch.rand(6, 4), torch.arange(6) % 3
        >>> objective = im.SCORE(im.Linf(8 / 255))
        >>> objective(model, x, y).backward()
    """

    beta: float = 4.0

    _theory_name = "score"

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        y = probabilities(y, logits)
        # The mean square distance to one-hot rows is that to their mean, plus their variance.
        return ((logits.softmax(1) - y).square() + y * (1 - y)).sum(1)

    @takes_probabilities
    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        return self.beta * (adversarial_logits.softmax(1) - logits.softmax(1)).square().sum(1)
