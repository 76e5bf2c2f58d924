"""PGD-AT with a smaller radius for the examples that are wrong already, whose adversarial error is 1 at any radius."""

from dataclasses import dataclass

import torch

import ironmargin as im


@dataclass(frozen=True, kw_only=True)
class OwnRadius(im.AdversarialTraining):
    wrong: float = 0.5  # the multiples of the perturbation that wrong and right examples get
    right: float = 1.0

    def perturb(self, model, x, y, **options):
        x_adv = super().perturb(model, x, y, **options)
        with torch.no_grad():
            is_right = self._state.average(x).argmax(1) == y
        multiple = torch.where(is_right, self.right, self.wrong).view(-1, 1, 1, 1)
        return (x + multiple * (x_adv - x)).clamp(0, 1)
