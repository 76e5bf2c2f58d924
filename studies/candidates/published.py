"""Other authors' methods, written on the hooks of `im.Objective`."""

from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy, one_hot

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class NuAT(im.Objective):
    """Sriramanan et al. (2021): cross-entropy, plus the nuclear norm of the batch's change in logits."""

    weight: float = 4.0

    def clean_loss(self, logits, y):
        return cross_entropy(logits, y, reduction="none")

    def adversarial_loss(self, logits, adversarial_logits, y):
        norm = torch.linalg.matrix_norm((adversarial_logits - logits).float(), "nuc")
        return (self.weight * norm / len(y)).expand(len(y))


@dataclass(frozen=True, kw_only=True)
class SelfDistillation(im.AdversarialTraining):
    """Wu et al. (2024): the label is mixed with the averaged model's answer, less so where that answer is wrong."""

    attack_maximises: str = "cross-entropy"
    trust: tuple[float, float] = (0.7, 0.95)  # at the start of the run and at its end
    temperature: tuple[float, float] = (2.5, 2.0)

    def adversarial_term(self, context):
        trust, temperature = (a + context.progress * (b - a) for a, b in (self.trust, self.temperature))
        answer = (context.average(context.x).logits.float() / temperature).softmax(1)
        label = one_hot(context.y, answer.shape[1])
        share = (trust - (answer.amax(1) - (answer * label).sum(1))).clamp(0, 1)[:, None]
        return cross_entropy(context.adversarial.logits, share * answer + (1 - share) * label, reduction="none")


@dataclass(frozen=True, kw_only=True)
class Distillation(im.AdversarialTraining):
    """The adversarial term of Zi et al. (2021): the label is a robust teacher's answer at x."""

    attack_maximises: str = "cross-entropy"
    share: float = 1.0
    temperature: float = 1.0

    def adversarial_term(self, context):
        answer = (context.teacher(context.x).logits.float() / self.temperature).softmax(1)
        target = self.share * answer + (1 - self.share) * one_hot(context.y, answer.shape[1])
        return cross_entropy(context.adversarial.logits, target, reduction="none")
