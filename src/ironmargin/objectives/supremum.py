"""The supremum form of a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from ironmargin.errors import InputError
from ironmargin.losses.soft_labels import over_labels, takes_probabilities
from ironmargin.objectives.base import Objective, cross_entropy


@dataclass(frozen=True, kw_only=True)
class AdversarialTraining(Objective):
    """The worst loss within the threat. With cross-entropy it is PGD adversarial training (Madry et al. 2018).

        loss(x, y) = sup loss(h(x′), y)

    Args:
        threat: The set around each input that the supremum is over. The attack's options are those of `Objective`.
        loss: A function `loss(logits, y, reduction="none")` from [B, n] and [B] to [B], such as those of `im.losses`
            and `torch.nn.functional`. The default is cross-entropy.

    Returns:
        From `objective(model, x, y)`, with x [B, ...] and y [B] or [B, n], the mean loss. The clean term is 0.

    Example:
        >>> model, x, y = torch.nn.Linear(4, 3), torch.rand(6, 4), torch.arange(6) % 3
        >>> objective = im.AdversarialTraining(im.Linf(8 / 255), loss=im.losses.sum_loss)
        >>> objective(model, x, y).backward()
    """

    loss: Callable[..., Tensor] | None = None

    uses_clean_logits = False
    _theory_name = "pgd-at"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss is not None and not callable(self.loss):
            raise InputError(f"loss must be a Python function such as im.losses.sum_loss, not {self.loss!r}.")

    @takes_probabilities
    def clean_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))

    @takes_probabilities
    def adversarial_loss(self, logits: Tensor, adversarial_logits: Tensor, y: Tensor) -> Tensor:
        if self.loss is None:
            return cross_entropy(adversarial_logits, y)
        loss = partial(self.loss, reduction="none")  # `func` is the function itself, also inside a user's partial
        if loss.func is functional.cross_entropy or hasattr(loss.func, "takes_probabilities"):
            return loss(adversarial_logits, y)
        return over_labels(loss, y, adversarial_logits)

    def __str__(self) -> str:
        return "PGD adversarial training" if self.loss is None else "adversarial training with a custom loss"
