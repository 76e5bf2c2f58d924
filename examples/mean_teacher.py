"""TRADES with the averaged model as its teacher: ironmargin train --objective examples/mean_teacher.py:MeanTeacher"""

from dataclasses import dataclass

from torch.nn.functional import cross_entropy, kl_div

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class MeanTeacher(im.Objective):
    beta: float = 6.0

    def clean_loss(self, logits, y):
        return cross_entropy(logits, y, reduction="none")

    def adversarial_term(self, context):
        target = context.average(context.x).logits.log_softmax(1)
        prediction = context.adversarial.logits.log_softmax(1)
        return self.beta * kl_div(prediction, target, reduction="none", log_target=True).sum(1)
