"""Losses that grow as a square."""

from dataclasses import dataclass

from torch.nn.functional import cross_entropy, one_hot

import ironmargin as im


def differences(logits, y):
    """The label's lead over each class, [B, n], which is 0 at the label."""
    return logits.gather(1, y[:, None]) - logits


def brier(logits, y, reduction):
    """The squared error of the softmax outputs, times 2 to bring its slope near the cross-entropy's."""
    return 2 * (logits.softmax(1) - one_hot(y, logits.shape[1])).square().sum(1)


def squared_hinge(logits, y, reduction):
    """The sum over the rivals of (1 − lead)₊², over 4 for the same reason."""
    return ((1 - differences(logits, y)).relu().square().sum(1) - 1) / 4


@dataclass(frozen=True, kw_only=True)
class HingedSquare(im.Objective):
    """A smooth loss that counts only the leads that fall, and only their fall below `cap`."""

    nu: float = 0.15
    cap: float = 2.0

    def clean_loss(self, logits, y):
        return cross_entropy(logits, y, reduction="none")

    def adversarial_loss(self, logits, adversarial_logits, y):
        falls = differences(logits, y).clamp(max=self.cap) - differences(adversarial_logits, y)
        return self.nu * falls.relu().square().sum(1)
