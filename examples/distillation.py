"""Learning from a robust teacher's probabilities, after Zi et al. (2021).

ironmargin train --data digits --objective examples/distillation.py:Distillation --set training.teacher=RUN
"""

from dataclasses import dataclass, replace

from torch.nn.functional import one_hot

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class Taught(im.Objective):
    """Put it before any objective, and `share` of each label becomes the teacher's answer at x."""

    share: float = 0.8

    def taught(self, context):
        answer = context.teacher(context.x).logits.float().softmax(1)
        label = context.y if context.y.is_floating_point() else one_hot(context.y, answer.shape[1])
        return replace(context, y=self.share * answer + (1 - self.share) * label)

    def clean_term(self, context):
        return super().clean_term(self.taught(context))

    def adversarial_term(self, context):
        return super().adversarial_term(self.taught(context))


@dataclass(frozen=True, kw_only=True)
class Distillation(Taught, im.AdversarialTraining):
    attack_maximises: str = "cross-entropy"  # with the true label


@dataclass(frozen=True, kw_only=True)
class SmoothDistillation(Taught, im.AdvCompSum):
    pass
