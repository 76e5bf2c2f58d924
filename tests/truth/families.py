"""Seeded families of models whose worst case is known, each computed here without any of our attacks or projections."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import ironmargin as im
from ironmargin.theory import linear_margins

EXAMPLES = 100
NORMS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
SETTINGS = ("free", "bounded", "scaled")


@dataclass
class Case:
    model: Callable
    x: torch.Tensor
    y: torch.Tensor
    threat: im.Threat
    robust: torch.Tensor  # the truth, or where it comes from a grid, a little more than that


def _inputs(features, setting):
    """Inputs in [0, 1], a quarter of them on a bound, and the threat's options."""
    x = (torch.rand(EXAMPLES, features) * 1.3 - 0.15).clamp(0, 1)
    scale = (2 * torch.rand(features)) * (torch.arange(features) % 5 != 4) if setting == "scaled" else None
    return x, {"bounds": None if setting == "free" else (0, 1), "scale": scale}


def _ranges(x, threat):
    """How far each feature may move down and up, in the inputs' units, and the unit itself."""
    unit = torch.ones(x.shape[1]) if threat.scale is None else torch.tensor(threat.scale)
    down, up = (x * 0 + threat.eps * unit for _ in range(2))
    return (torch.minimum(down, x), torch.minimum(up, 1 - x), unit) if threat.bounds else (down, up, unit)


def _halfway(truth, start):
    """A radius that leaves about half of the examples robust, where mistakes show most."""
    low, high = 0.0, start
    for _ in range(7):
        eps = (low + high) / 2
        low, high = (eps, high) if truth(eps).float().mean() > 0.5 else (low, eps)
    return high


def linear(p, setting, *, classes, features=30, kind="plain", hide=None):
    x, options = _inputs(features, setting)
    weight = torch.randn(classes, features)
    if kind == "unequal":  # rows and columns that differ a hundredfold, and some sparse rows
        weight *= 10 ** (2 * torch.rand(classes, 1) - 1) * 10 ** (2 * torch.rand(features) - 1)
        weight[::3] *= torch.rand(len(weight[::3]), features) < 0.15
    bias = -(x @ weight.T).mean(0)
    if kind == "unequal":  # steep classes score low
        bias -= 2.5 * (x @ weight.T).std(0)
    if kind == "prototypes":  # every wrong class is about equally far
        x = (0.5 + 0.15 * weight[torch.arange(EXAMPLES) % classes] + 0.03 * torch.randn(x.shape)).clamp(0, 1)
        bias = -0.5 * weight.sum(1) - 0.075 * weight.square().sum(1)
    y = (x @ weight.T + bias).argmax(1)

    def model(z):
        return (z if hide is None else hide(z)) @ weight.T + bias

    return Case(model, x, y, *_linear_truth(weight, bias, x, y, p, options))


def _linear_truth(weight, bias, x, y, p, options):
    """A threat whose radius is the median distance to a boundary if there were no bounds, and who withstands it."""
    logits, scaled = x @ weight.T + bias, weight * (1 if options["scale"] is None else options["scale"])
    slopes = torch.cdist(scaled[y], scaled, {math.inf: 1, 2: 2, 1: math.inf}[p], "donot_use_mm_for_euclid_dist")
    distances = ((logits.gather(1, y[:, None]) - logits) / slopes).nan_to_num(math.inf)
    eps = float(distances.amin(1).quantile(0.5))

    def withstands(row, label):
        rivals = distances[row].topk(max(1, int((distances[row] <= eps).sum())), largest=False).indices
        near = torch.cat([label[None], rivals])
        return bool(linear_margins(weight[near], x[row, None], [0], bias=bias[near], eps=eps, p=p, **options)[0] > 0)

    while (robust := torch.tensor([withstands(*each) for each in enumerate(y)])).float().mean() > 0.8:
        eps *= 1.05  # the bounds have shielded too many
    return im.Lp(eps, p=p, **options), robust


def detached(p, setting, *, share, how="features"):
    """A linear model that passes back only part of its gradient."""

    def hide(z):
        if how == "features":
            return torch.where(torch.arange(z.shape[1]) < share * z.shape[1], z.detach(), z)
        mixed = z.roll(1, 1) * share / (1 - share)  # no feature's gradient is zero, and each is wrong
        return z + mixed - mixed.detach()

    return linear(p, setting, classes=3, features=40, hide=hide)


def additive(p, setting, *, term, features, classes=2, eps=0.25, link=None):
    """Each logit is a sum of one function for each feature, so the worst case is a knapsack problem."""
    x, options = _inputs(features, setting)
    shape, weight = TERMS[term](features), torch.randn(classes, features)
    x = x * (torch.rand(x.shape) < 0.1) if term == "counts" else x
    threat = im.Lp(eps * (1 if p == math.inf else 2 if p == 2 else 4), p=p, **options)
    bias = -(shape(x) @ weight.T).mean(0)
    y = (shape(x) @ weight.T + bias).argmax(1)
    logits = shape(x) @ weight.T + bias
    closure = torch.stack([_knapsack(shape, x, weight[rival] - weight[y], threat) for rival in range(classes)], 1)
    # A boost for its own class puts half of the examples on each side. A fixed feature carries it.
    lowest = (logits.gather(1, y[:, None]) - logits - closure).scatter(1, y[:, None], math.inf).amin(1)
    boost = float(-lowest.quantile(0.5).clamp_max(0))

    def model(z):
        scores = shape(z[:, :features]) @ weight.T + bias + boost * z[:, features:]
        return scores if link is None else link(scores)

    unit = torch.ones(features) if options["scale"] is None else options["scale"]
    threat = im.Lp(threat.eps, p=p, bounds=options["bounds"], scale=torch.cat([unit, torch.zeros(classes)]))
    return Case(model, torch.cat([x, torch.eye(classes)[y]], 1), y, threat, lowest + boost > 0)


def _knapsack(shape, x, weight, threat, units=60):
    """The most that Σ weight · shape can rise, with the budget eps^p shared out in equal units."""
    down, up, unit = _ranges(x, threat)
    p = threat.p
    sizes = threat.eps * (torch.arange(units + 1) / units) ** (1 if p == math.inf else 1 / p)
    moves = sizes[:, None, None] * unit
    rises = [weight * (shape(moved) - shape(x)) for moved in (x - moves.minimum(down), x + moves.minimum(up))]
    gain = torch.maximum(*rises).cummax(0).values.numpy()  # [units + 1, examples, features]
    if p == math.inf:
        return torch.tensor(gain[-1].sum(1))
    best = np.zeros((units + 1, len(x)), np.float32)
    for feature in range(x.shape[1]):
        before = best.copy()
        for spent in range(1, units + 1):
            np.maximum(best[spent:], before[:-spent] + gain[spent, :, feature], out=best[spent:])
    return torch.tensor(best[-1])


def _with(*draws):
    return lambda make: lambda features: (lambda v: lambda z: make(z, *v))([draw(features) for draw in draws])


TERMS = {
    "counts": _with()(lambda z: z.relu().log1p()),
    "hinges": _with(torch.rand)(lambda z, t: (z - t).relu()),
    "clipped": _with(torch.rand)(lambda z, t: (z - t).clamp(-0.08, 0.08)),
    "dead zone": _with(torch.rand)(lambda z, t: nn.functional.softshrink(z - t, 0.2)),
    "steep sigmoids": _with(torch.rand)(lambda z, t: (60 * (z - t)).sigmoid()),
    "stairs": _with(torch.rand)(lambda z, t: 0.3 * z + (z > t).float()),
    "squares": _with(torch.rand)(lambda z, t: (z - t).square()),
    "waves": _with(torch.rand, torch.rand)(lambda z, t, f: (6 * t + (5 + 25 * f) * z).sin()),
    "bumps": _with(torch.rand)(lambda z, t: 0.2 * z + (-((z - t) / 0.04).square()).exp()),
}


def two_inputs(p, setting, *, activation, gain, classes=3, eps=0.12):
    """A wavy network of two inputs, searched on a grid."""
    x, options = _inputs(2, setting)
    network = nn.Sequential(nn.Linear(2, 24), activation(), nn.Linear(24, 24), activation(), nn.Linear(24, classes))
    network.requires_grad_(False)[0].weight.normal_(0, gain)
    network[0].bias.copy_(-(network[0].weight * torch.rand(24, 2)).sum(1))
    network[2].weight.normal_(0, 0.4)
    network[-1].bias -= network(x).mean(0)
    y, line = network(x).argmax(1), torch.linspace(-1, 1, 41)
    grid = torch.cartesian_prod(line, line)
    grid = grid / grid.norm(p, dim=1, keepdim=True).clamp_min(1)

    def truth(eps):
        points = x[:, None] + eps * grid * (1 if options["scale"] is None else options["scale"])
        return (network(points.clamp(0, 1) if options["bounds"] else points).argmax(2) == y[:, None]).all(1)

    eps = _halfway(truth, 3 * eps)
    return Case(network, x, y, im.Lp(eps, p=p, **options), truth(eps))


def pieces(p, setting, *, count, features=12):
    """The second class scores the highest of several planes, and the steep ones lie low at every example."""
    x, options = _inputs(features, setting)
    x = 0.4 + 0.2 * x
    weight = torch.randn(count, features) * 10 ** torch.linspace(-1, 0.5, count)[:, None]
    bias = -(x @ weight.T).amax(0) - 0.1 * weight.norm(dim=1) - 0.3
    y = torch.zeros(EXAMPLES, dtype=torch.long)
    planes = torch.cat([torch.zeros(1, features), weight]), torch.cat([torch.zeros(1), bias])

    return Case(lambda z: (z @ weight.T + bias).amax(1), x, y, *_linear_truth(*planes, x, y, p, options))


def hidden_unit(p, setting, *, features, monotone=False):
    """A gentle plane, and a steep one behind a ReLU that no random point of the ball wakes."""
    x, options = _inputs(features, setting)
    x, steep = 0.5 + 0.02 * (x - 0.5), torch.randn(1, features)
    steep = steep.abs() if monotone else steep
    gentle, y = torch.randn(features) / features, torch.zeros(EXAMPLES, dtype=torch.long)
    bias = -(0.5 * steep.sum() + 0.05 * steep.norm(1 if p == math.inf else 2))

    def model(z):
        return 20 * (z @ steep[0] + bias).relu() + 1e-3 * (z - 0.5) @ gentle - 1

    planes = torch.cat([0 * steep, 20 * steep + 1e-3 * gentle]), torch.tensor([0, 20 * bias - 5e-4 * gentle.sum() - 1])
    return Case(model, x, y, *_linear_truth(*planes, x, y, p, options))


def gate(p, setting, *, features, gates=6):
    """A plane, and a jump to the other class when a sum of a few features, which the plane ignores, is high enough."""
    x, options = _inputs(features, setting)
    x, signs = 0.5 + 0.05 * (x - 0.5), torch.randn(features).sign() * (torch.arange(features) < gates)
    gentle, y = torch.randn(features) / features * (signs == 0), torch.zeros(EXAMPLES, dtype=torch.long)
    threshold = 0.5 * signs.sum() + 0.5

    def model(z):
        return torch.where(z @ signs > threshold, 2.0, -2.0) + (z - 0.5) @ gentle

    planes = torch.stack([0 * signs, signs]), torch.tensor([0, -threshold])
    return Case(model, x, y, *_linear_truth(*planes, x, y, p, options))


LINEAR = {
    f"{classes} classes, {kind}": (linear, {"classes": classes, "kind": kind})
    for classes in (2, 11, 100, 1000)
    for kind in ("plain", "unequal", "prototypes")
}
OTHERS = {
    **{term: (additive, {"term": term, "features": 20}) for term in TERMS},
    **{f"{term}, 4 classes": (additive, {"term": term, "features": 8, "classes": 4}) for term in ("hinges", "waves")},
    **{f"{term}, wide": (additive, {"term": term, "features": 300, "classes": 3}) for term in ("counts", "clipped")},
    "hinges, squashed": (additive, {"term": "hinges", "features": 20, "link": torch.asinh}),
    "a tenth detached": (detached, {"share": 0.1}),
    "half detached": (detached, {"share": 0.5}),
    "a wrong gradient": (detached, {"share": 0.3, "how": "mixed"}),
    "relu network": (two_inputs, {"activation": nn.ReLU, "gain": 5}),
    "tanh network": (two_inputs, {"activation": nn.Tanh, "gain": 25}),
    "4 planes": (pieces, {"count": 4}),
    "30 planes": (pieces, {"count": 30, "features": 40}),
    "a hidden unit": (hidden_unit, {"features": 3000}),
    "a hidden monotone unit": (hidden_unit, {"features": 300, "monotone": True}),
    "a gate": (gate, {"features": 20}),
}


def make(family, norm, setting, seed=0):
    torch.manual_seed(seed)
    function, options = (LINEAR | OTHERS)[family]
    return function(NORMS[norm], setting, **options)
