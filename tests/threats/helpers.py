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


def linear_problem(classes, count=60, shape=(2, 7, 9)):
    """A linear model, and images that lie nearer or further along their class's weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(torch.Size(shape).numel(), classes))
    weight = model.requires_grad_(False)[1].weight.normal_()
    model[1].bias.copy_(-weight.sum(1) / 2)
    signal = weight[torch.arange(count) % classes].view(count, *shape) * torch.linspace(0, 0.2, count).view(-1, 1, 1, 1)
    x = (0.5 + signal + 0.05 * torch.randn(count, *shape)).clamp(0, 1)
    return model, x, model(x).argmax(1)
