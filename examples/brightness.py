"""A threat that is no norm ball: the whole image gets lighter or darker by up to eps.

ironmargin train --data digits --threat examples/brightness.py:Brightness --out runs/bright
ironmargin evaluate runs/bright --threat examples/brightness.py:Brightness
"""

from dataclasses import dataclass

import torch

import ironmargin as im


@dataclass(frozen=True)
class Brightness(im.Threat):
    eps: float = 0.3

    def sample(self, x, *, generator=None):
        shift = self.eps * (2 * torch.rand(len(x), generator=generator, device=x.device) - 1)
        return self.shifted(x, shift)

    def project(self, x, x_adv):
        change = (x_adv - x).flatten(1)
        shift = change.sum(1).sign() * change.abs().amax(1)  # the bounds may have held some pixels back
        return self.shifted(x, shift.clamp(-self.eps, self.eps))

    def contains(self, x, x_adv):
        return torch.isclose(x_adv, self.project(x, x_adv), atol=1e-6).flatten(1).all(1)

    def shifted(self, x, shift):
        return (x + shift.view(-1, 1, 1, 1)).clamp(*self.limits(x))

    def describe(self, *, kind=None):
        return f"make the whole image lighter or darker by up to {self.eps:g}, on a scale from 0 to 1"
