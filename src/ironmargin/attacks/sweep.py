"""Starting points from a look at the whole set, for models whose gradient at one point says little about the rest."""

import math

import torch
from torch import Tensor

from ironmargin.attacks.scores import lead, targeted_lead
from ironmargin.attacks.search import Block, Search
from ironmargin.attacks.target import pick
from ironmargin.threats.geometry import TINY
from ironmargin.threats.regions import Ball


def sweep(block: Block, *, levels: int) -> None:
    """Move each feature through its whole range, and put the block where the features gain most together.

    All features move at once, each way in turn, and integrating a feature's own gradient gives its gain at each level.
    That is exact for a sum over features, however flat or wavy each term is, and it costs 2 · levels + 1 gradients.
    """
    ball, p = block.region, block.region.threat.p
    assert isinstance(ball, Ball)
    signs = ball.signs(block.search.generator)
    block.read(targeted_lead)
    at_example, offsets, gains = block.grad, [ball.zeros()], [ball.zeros()]
    for way in (signs, -signs):
        end = ball.room(way).clamp_max_(ball.eps).mul_(way)
        offset, grad, gain = offsets[0], at_example, gains[0]
        for level in range(1, levels + 1):
            # Features that share a budget mostly move a little, so their levels lie closer together at first.
            block.offset = end * (level / levels) ** (1 if p == math.inf else 2)
            block.read(targeted_lead)
            gain = gain.addcmul(grad + block.grad, block.offset - offset, value=0.5)
            offset, grad = block.offset, block.grad
            offsets.append(offset)
            gains.append(gain)
    block.offset = ball.project(_best_levels(offsets, gains, ball.eps, p))


def _best_levels(offsets: list[Tensor], gains: list[Tensor], eps: float, p: float) -> Tensor:
    """Each feature's level of highest gain, less a price on |offset|^p that is just high enough to keep the radius."""
    costs = [] if p == math.inf else [(offset.abs() / eps) ** p for offset in offsets]

    def choose(price: Tensor | None) -> Tensor:
        best, top = offsets[0].clone(), gains[0]
        for level in range(1, len(offsets)):
            net = gains[level] if price is None else gains[level].addcmul(costs[level], price, value=-1)
            best.lerp_(offsets[level], (net - top).sign_().clamp_min_(0))
            top = torch.maximum(top, net)
        return best

    if p == math.inf:
        return choose(None)
    # The best total within the radius is above any one feature's gain and below the sum of theirs. So is its price.
    most = torch.stack(gains).amax(0)
    low, high = 1e-3 * most.amax(1, keepdim=True), most.sum(1, keepdim=True)
    for _ in range(10):
        price = low.clamp_min(TINY).sqrt() * high.sqrt()
        outside = ((choose(price).abs() / eps) ** p).sum(1, keepdim=True) > 1
        low, high = torch.where(outside, price, low), torch.where(outside, high, price)
    return choose(high)


def best_of_draws(block: Block, *, draws: int) -> None:
    """Put the block at the best of random points, half of them on the set's edge."""
    region, generator = block.region, block.search.generator
    for draw in range(draws):
        block.offset = region.sample(generator)
        if draw % 2:
            block.offset = region.step(block.offset, block.offset, block.full(region.eps / 2))
        if not block.visit(targeted_lead, gradient=False):
            return
        block.remember_best()
    block.offset = block.best.clone()


def search_randomly(search: Search, *, draws: int) -> None:
    """Try random points of the set. It is all that can be done under a threat that has no projection."""
    for _ in range(draws):
        standing = (search.error < 1).nonzero().squeeze(1)
        if not len(standing):
            return
        points, y = search.threat.sample(search.x[standing], generator=search.generator), search.y[standing]
        suspect = search.target.read(points, y, y, lead, gradient=False, extras=pick(search.extras, standing)).suspect
        if suspect.any():
            search.offer(standing[suspect], points[suspect])
