"""Cortes, Mohri and Zhong's losses for imbalanced classes (NeurIPS 2025, arXiv 2512.23947), taken at x′."""

from dataclasses import dataclass

import torch

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class _LongTailed(im.Objective):
    """The classes' shares fall geometrically, to `rarest` of the first one's. Their q is τ − 1."""

    rarest: float = 0.1
    tau: float = 1.0
    uses_clean_logits = False

    def shares(self, logits):
        counts = self.rarest ** torch.linspace(0, 1, logits.shape[1], device=logits.device)
        return counts / counts.sum()

    def clean_loss(self, logits, y):
        return logits.new_zeros(len(y))


class LogitAdjusted(_LongTailed):
    """GLA: a rare class must win by a margin that grows with its rarity."""

    def adversarial_loss(self, logits, adversarial_logits, y):
        adjusted = adversarial_logits + self.shares(logits).log() / (2 - self.tau)
        return im.losses.comp_sum(adjusted, y, tau=self.tau, reduction="none")


class ClassAware(_LongTailed):
    """GCA: a weight of 1/share, and logits over a margin that grows as the share's cube root. Both average 1."""

    def adversarial_loss(self, logits, adversarial_logits, y):
        shares = self.shares(logits)
        margins = shares ** (1 / 3) / (shares ** (1 / 3)).mean()
        losses = im.losses.comp_sum(adversarial_logits / margins[y, None], y, tau=self.tau, reduction="none")
        return losses / (len(shares) * shares[y])
