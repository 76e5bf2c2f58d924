import random

import torch
from torch import nn

import ironmargin as im
from ironmargin.bounds.tracing import trace
from ironmargin.runtime.guards import attacking

ACTIVATIONS = [nn.ReLU, nn.SiLU, nn.GELU, lambda: nn.GELU("tanh"), nn.Tanh, nn.Sigmoid]


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def traced(model, x):
    with attacking(model) as forward:
        return trace(forward, x)[0]


def _batch_norm(kind, channels):
    norm = kind(channels)
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def _block(rng, channels, side, activation):
    """A random block that keeps the channels, for a map of at least `side` across."""
    stride, kernel = rng.choice([1, 1, 2]), rng.choice([1, 2, 3])
    convolution = nn.Conv2d(
        channels,
        channels,
        kernel,
        stride,
        kernel // 2,
        dilation=1 + (side > 5 and rng.random() < 0.3),
        groups=rng.choice([1, 1, 2]),
    )
    same = nn.Conv2d(channels, channels, 3, padding=1, padding_mode=rng.choice(["zeros", "replicate"]))
    blocks = [
        nn.Sequential(convolution, _batch_norm(nn.BatchNorm2d, channels), activation()),
        nn.Sequential(convolution, activation()),
        Function(lambda x, f, g: g(f(x) + x), same, activation()),
        Function(lambda x, f, g: x - 0.5 * f(g(x)), same, activation()),
        Function(lambda x, f, g: torch.cat([g(f(x))[:, 1:], 1 - x[:, :1]], 1), same, activation()),
        nn.Sequential(same, activation(), nn.MaxPool2d(3, 2, 1)),
        nn.Sequential(same, nn.MaxPool2d(2, ceil_mode=True), activation()),
        nn.Sequential(nn.ConstantPad2d((0, 1, 1, 0), 0.3), nn.AvgPool2d(2, 1), activation()),
    ]
    return rng.choice(blocks)


def random_case(seed):
    """A model in float64, inputs, and a threat, all drawn at random."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def activation():
        return rng.choice(ACTIVATIONS if seed % 2 else ACTIVATIONS[:1])()

    if seed % 3:
        shape = (2, rng.randint(5, 9), rng.randint(5, 9))
        network = nn.Sequential(nn.Conv2d(2, 4, 3, rng.choice([1, 2]), 1), activation())
        for _ in range(rng.randint(1, 3)):
            network.append(_block(rng, 4, min(network.eval()(torch.rand(1, *shape)).shape[2:]), activation))
        network.append(rng.choice([nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(2)]))
    else:
        shape = (rng.randint(2, 12),)
        network = nn.Sequential(nn.Linear(*shape, 12), _batch_norm(nn.BatchNorm1d, 12), activation())
        network.append(Function(lambda x, f, g: x + g(f(x)), nn.Linear(12, 12), activation()))
    features = network.eval()(torch.rand(1, *shape)).numel()
    network.extend([nn.Flatten(), nn.Linear(features, 8), activation(), nn.Linear(8, rng.choice([1, 3, 4]))])
    for name, parameter in network.named_parameters():
        parameter.data *= 2 if name.endswith("weight") and parameter.ndim > 1 else 1
    model = im.Normalized(network, torch.rand(shape[0]), torch.rand(shape[0]) + 0.3).double().eval()

    x = (torch.rand(3, *shape, dtype=torch.float64) * 1.4 - 0.2).clamp(0, 1)
    options = {"bounds": rng.choice([(0, 1), None]), "scale": rng.choice([None, (torch.rand(shape) * 2 - 0.3).relu()])}
    eps = rng.choice([0.01, 0.05, 0.15])
    balls = [im.Linf(eps, **options), im.L2(3 * eps, **options), im.L1(6 * eps, **options)]
    return model, x, rng.choice([*balls, balls[0], im.Lp(2 * eps, p=3, **options)])


def reached(model, x, rows, threat, steps=12):
    """The least value of each function of the logits, [B, k], that Frank-Wolfe steps from random points meet."""
    count, k, _ = rows.shape
    centres, functions = x.repeat_interleave(k, 0).repeat(3, *[1] * (x.ndim - 1)), rows.flatten(0, 1).repeat(3, 1)
    point, least = threat.sample(centres), torch.tensor(torch.inf)
    with attacking(model) as forward:
        for step in range(steps):
            values = (forward(point.requires_grad_()) * functions).sum(1)
            (grad,) = torch.autograd.grad(values.sum(), point)
            least = torch.minimum(least, values.detach())
            point = torch.lerp(point.detach(), threat.extreme(centres, -grad), 1 if step < 3 else 0.4)
    return least.view(3, count, k).amin(0)


def two_inputs(activation, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 3))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=3 / layer.in_features**0.5)
    return model


def least_on_a_grid(model, x, y, threat, points=61):
    steps = torch.linspace(-threat.eps, threat.eps, points)
    offsets = torch.cartesian_prod(steps, steps)
    grid = (x[:, None] + offsets[threat.norm(offsets) <= threat.eps]).clamp(*threat.limits(x))
    with torch.no_grad():
        return im.losses.margin(model(grid.flatten(0, 1)), y.repeat_interleave(grid.shape[1])).view(len(x), -1).amin(1)
