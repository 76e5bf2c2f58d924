"""PGD training with a penalty on features: ironmargin train --objective examples/feature_penalty.py:Features"""

from dataclasses import dataclass

from torch.nn.functional import cosine_similarity, cross_entropy

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class Features(im.Objective):
    weight: float = 4.0

    uses_features = True

    def clean_loss(self, logits, y):
        return cross_entropy(logits, y, reduction="none")

    def adversarial_term(self, context):
        loss = cross_entropy(context.adversarial.logits, context.y, reduction="none")
        # An angle, since a network could shrink a distance by scaling its features down.
        before, after = context.clean.features.flatten(1), context.adversarial.features.flatten(1)
        return loss + self.weight * (1 - cosine_similarity(before, after))
