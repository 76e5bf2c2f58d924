"""Threats that are no norm ball, as users would write them for vectors."""

import torch

import ironmargin as im


class Shift(im.Threat):
    """Every feature moves by the same amount. It can project."""

    def sample(self, x, *, generator=None):
        return x + self.eps * (2 * torch.rand(len(x), 1, generator=generator) - 1)

    def project(self, x, x_adv):
        return x + (x_adv - x).mean(1, keepdim=True).clamp(-self.eps, self.eps)

    def contains(self, x, x_adv):
        return ~((self.project(x, x_adv) - x_adv).abs() > 1e-6).any(1)  # careless of NaN


class Dropped(im.Threat):
    """One feature is set to 0. It can only sample."""

    def sample(self, x, *, generator=None):
        return x.scatter(1, torch.randint(x.shape[1], (len(x), 1), generator=generator), 0)

    def contains(self, x, x_adv):
        return ((x_adv != x).sum(1) <= 1) & ((x_adv == x) | (x_adv == 0)).all(1)
