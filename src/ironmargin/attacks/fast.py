"""The `fast` protocol: a little effort on every example and class, and much on those that come close to breaking.

Whether a run goes on depends on its own example alone, never on a ranking over the set.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ironmargin.attacks.fab import follow_boundary
from ironmargin.attacks.scores import rivals, targeted_lead
from ironmargin.attacks.search import Block, Search
from ironmargin.attacks.square import random_search
from ironmargin.threats import L2
from ironmargin.threats.geometry import TINY
from ironmargin.threats.lp import is_standard


class Round(NamedTuple):
    """Fresh runs for each example and class whose least gap so far is at most `share` of the clean one."""

    share: float
    steps: int
    restarts: int


FIRST_STEPS = 4
ROUNDS = (Round(0.5, 20, 1), Round(0.25, 100, 1), Round(0.1, 100, 3))
MOMENTUM = 0.5
WAVE = 9  # classes taken on at a time
MOST_CLASSES = 99
REACH = 1.0  # a later class is tried if its gap is within this many times the most that a gap has closed
FAB_STEPS = 100
# A FAB run has settled when, for so many steps, its plane is about as far away as its point, and both are out of reach.
CALM_STEPS, AGREEMENT, BEYOND = 3, 0.35, 1.1
QUERIES = 1500
PACE = 3  # how much sooner than in the full attack the windows shrink
# After so many queries, an example goes on if its margin is at most this share of the clean one.
LINF_SHARES = {20: 0.9, 50: 0.7, 100: 0.55, 200: 0.35, 400: 0.18, 800: 0.05}
OTHER_SHARES = {50: 0.95, 100: 0.85, 200: 0.7, 400: 0.6, 800: 0.35}  # their progress comes later, and in jumps

MARGIN_BUDGET = {"first_steps": FIRST_STEPS, "rounds": [each._asdict() for each in ROUNDS], "targets": MOST_CLASSES}
FAB_BUDGET = {"targets": WAVE, "most_steps": FAB_STEPS, "agreement": AGREEMENT, "calm_steps": CALM_STEPS}


def search_margins(search: Search) -> None:
    """Close the gaps h_y − h_t to the wrong classes t, in rounds of growing length."""
    logits = search.target.logits(search.x)
    aims = rivals(logits, search.y, MOST_CLASSES)
    clean = (logits.gather(1, search.y[:, None]) - logits.gather(1, aims)).to(search.x.dtype)
    gaps, tried = clean.clone(), torch.zeros_like(aims, dtype=torch.bool)
    for first in range(0, aims.shape[1], WAVE):
        wanted, wave = torch.zeros_like(tried), slice(first, first + WAVE)
        closed = (clean - gaps).nan_to_num(0).amax(1, keepdim=True)
        wanted[:, wave] = clean[:, wave] <= REACH * closed if first else True
        _round(search, aims, wanted, gaps, steps=FIRST_STEPS, restarts=0)
        tried |= wanted
    for share, steps, restarts in ROUNDS:
        _round(search, aims, tried & (gaps <= share * clean), gaps, steps=steps, restarts=restarts)


def _round(search: Search, aims: Tensor, wanted: Tensor, gaps: Tensor, *, steps: int, restarts: int) -> None:
    """Run on the wanted pairs, from random points or (no restarts) the examples, and lower `gaps` to the least seen."""
    copies, columns = max(restarts, 1), aims.shape[1]
    for block in search.blocks(aims.repeat(1, copies), wanted.repeat(1, copies)):
        s = block.state
        s.offset = block.region.sample(search.generator) if restarts else block.region.zeros()
        if _descend(block, steps):
            gaps.view(-1).scatter_reduce_(0, s.owner * columns + s.column % columns, -s.top[:, 0], "amin")
            block.finish(s.best)


def _descend(block: Block, steps: int) -> bool:
    """A jump to the linearisation's optimum, which is exact for a linear model, then momentum and cosine decay."""
    s, region = block.state, block.region
    s.momentum = region.zeros()
    for step in range(steps + 1):
        if not block.visit(targeted_lead, gradient=step < steps):
            return False
        block.remember_best()
        if step < steps:
            s.momentum.mul_(MOMENTUM).addcdiv_(s.slope, s.slope.abs().sum(1, keepdim=True).clamp_min_(TINY))
            size = block.full(region.eps * (1 + math.cos(math.pi * step / steps)) / 2)
            s.offset = region.step(s.offset, s.momentum, size) if step else region.extreme(s.slope)
    return True


def search_boundaries(search: Search) -> None:
    """FAB, for as long as each run has not settled on a boundary beyond the radius.

    A model trained against ℓ∞ often hides from local gradients the few large changes that other norms allow. FAB finds
    them from outside the ball. On such a model its planes keep missing the boundary, and on others they soon agree.
    """
    threat = search.threat
    geometry = threat if is_standard(threat) else L2(threat.eps, bounds=threat.bounds, scale=threat.scale)
    for block in search.blocks(search.rivals(WAVE), geometry=geometry):
        block.state.calm = block.full(0)
        follow_boundary(block, FAB_STEPS, review=partial(_drop_settled, block))


def _drop_settled(block: Block, step: int) -> None:
    s = block.state
    agrees = (s.estimate - s.length).abs() <= AGREEMENT * s.length
    s.calm = (s.calm + 1) * (agrees & (s.radii * (s.estimate / s.length).clamp_max(1) > BEYOND))
    block.keep(s.calm[:, 0] < CALM_STEPS)


def search_closest(search: Search, *, shares: dict[int, float]) -> None:
    """Square, for as long as each example's margin keeps falling fast enough to reach zero."""
    for block in search.blocks():
        random_search(block, QUERIES, pace=PACE, review=partial(_drop_distant, block, shares))


def _drop_distant(block: Block, shares: dict[int, float], query: int) -> None:
    if query in shares:
        block.keep((block.state.top >= shares[query] * block.state.clean)[:, 0])


def square_budget(shares: dict[int, float]) -> dict[str, object]:
    """The gradient-free stage's budget, as JSON values."""
    return {"queries": QUERIES, "shares": {str(query): share for query, share in shares.items()}}
