"""PGD-AT with more care for the rivals that are about to win. Each addition is at least 0, so the bound stays."""

from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy

import ironmargin as im


def leads(logits, y):
    """The label's lead over each rival, smallest first: [B, n − 1]."""
    return (logits.gather(1, y[:, None]) - logits).scatter(1, y[:, None], torch.inf).sort(1).values[:, :-1]


@dataclass(frozen=True, kw_only=True)
class NearRivals(im.Objective):
    smoothing: float = 0.0
    ramp: float = 0.0  # the weight of a smooth step on the margin, which counts the errors
    width: float = 0.25  # that step's width
    evenness: float = 0.0  # the weight of the variance of the leads
    draw: float = 0.0  # the chance that the attack aims at the second or third rival alone

    uses_clean_logits = False

    def clean_loss(self, logits, y):
        return logits.new_zeros(len(y))

    def adversarial_loss(self, logits, adversarial_logits, y):
        lead = leads(adversarial_logits, y)
        loss = cross_entropy(adversarial_logits, y, reduction="none", label_smoothing=self.smoothing)
        return loss + self.ramp * torch.sigmoid(-lead[:, 0] / self.width) + self.evenness * lead.var(1)

    def attack_score(self, logits, adversarial_logits, y):
        lead = leads(adversarial_logits, y)
        drawn = lead.gather(1, torch.randint_like(y[:, None], 1, 3))[:, 0]
        is_drawn = torch.rand_like(drawn) < self.draw
        return torch.where(is_drawn, -drawn, self.adversarial_loss(logits, adversarial_logits, y))
