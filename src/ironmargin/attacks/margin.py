"""The margin attack of `fast`: a little effort on every example and class, and much on those that nearly break.

It closes the gap h_y − h_t to each wrong class t. Whether a run goes on depends on its own example, never on a
ranking over the set.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ironmargin.attacks.classes import HIGHEST, classes_within_reach
from ironmargin.attacks.scores import targeted_lead
from ironmargin.attacks.search import Block, Search
from ironmargin.attacks.sweep import best_of_draws, from_afar, sweep, through_gates
from ironmargin.threats.geometry import TINY
from ironmargin.threats.lp import has_ball


class Round(NamedTuple):
    """Fresh runs for each example and class whose least gap so far is at most `share` of the clean one."""

    share: float
    steps: int
    restarts: int


FIRST_STEPS = 4
ROUNDS = (Round(0.5, 20, 1), Round(0.25, 100, 1), Round(0.1, 100, 3))
MOMENTUM = 0.5
ALWAYS_TRIED = 3  # the highest-scoring classes get their first steps whatever the gradient promises
HOPELESS = 0.75  # any other stops if a linear model would leave this share of the gap

FEW_FEATURES, VERY_FEW_FEATURES = 256, 16  # up to these, every class is swept, and random draws cover the set
COARSE_LEVELS, FINE_LEVELS, FAR_STARTS, DRAWS = 4, 16, 6, 128
SCOUTS = 32
BETTER = 0.05  # a global start beats the local search if it closes this much more of the clean gap
POLISH_STEPS, POLISH_SIZE = 20, 0.125

BUDGET = {
    "first_steps": FIRST_STEPS,
    "rounds": [each._asdict() for each in ROUNDS],
    "targets": "all within reach",
    "sweep_levels": [COARSE_LEVELS, FINE_LEVELS],
    "far_starts": FAR_STARTS,
    "draws": DRAWS,
}

Start = Callable[[Block], None]  # it sets the block's `offset`


class Gaps:
    """For each example, its wrong `classes` [B, K] and the `share` of each one's clean gap that is still open."""

    def __init__(self, search: Search) -> None:
        logits, self.search = search.logits(), search
        self.classes, self.within_reach = classes_within_reach(search, logits)
        self.clean = (logits.gather(1, search.y[:, None]) - logits.gather(1, self.classes)).to(search.x.dtype)
        self.share = torch.ones_like(self.clean)

    def closest(self, count: int, at_most: float = math.inf) -> Tensor:
        """Marks each example's `count` classes whose gaps have closed furthest, if they are down to `at_most`."""
        ranks = self.share.argsort(dim=1, stable=True).argsort(1)
        return (ranks < count) & (self.share <= at_most) & self.clean.isfinite()

    def run(
        self, wanted: Tensor, descend: Callable[[Block], None], start: Start | None = None, copies: int = 1
    ) -> None:
        """Attack the wanted pairs, from `start` or from the examples themselves, and note how close each came."""
        for block in self.search.blocks(self.classes.repeat(1, copies), wanted.repeat(1, copies)):
            block.column = block.column % self.classes.shape[1]
            if start is not None:
                start(block)
            if len(block):
                descend(block)
            if len(block):
                self.note(block, block.best_value)
                block.finish()

    def improved_on(self, earlier: Tensor) -> Tensor:
        """Which examples have a gap that has come well below its `earlier` share, and is no longer hopeless."""
        return (self.share < (earlier - BETTER).clamp_max(HOPELESS)).any(1)

    def share_at(self, block: Block, value: Tensor) -> Tensor:
        return (-value[:, 0] / self.clean[block.owner, block.column].clamp_min(TINY)).nan_to_num(1, 1)

    def note(self, block: Block, value: Tensor) -> None:
        pairs = block.owner * self.classes.shape[1] + block.column
        self.share.view(-1).scatter_reduce_(0, pairs, self.share_at(block, value), "amin")


def search_margins(search: Search) -> None:
    """Follow the gradients first, and then look for what they could not see."""
    gaps = Gaps(search)
    _search_locally(gaps)
    if search.target.gradient_samples == 1:  # noise would pass for progress
        broken = search.found
        _search_globally(gaps)
        search.misled = search.found & ~broken


def _search_locally(gaps: Gaps) -> None:
    highest = torch.arange(gaps.classes.shape[1], device=gaps.clean.device).expand_as(gaps.classes) < HIGHEST
    # The first gradient ranks a class by its gap over that gradient's dual norm, as in MALT (Melamed et al. 2024).
    gaps.run(highest, partial(_descend, steps=FIRST_STEPS, gaps=gaps))
    gaps.run(~highest & gaps.within_reach, partial(_descend, steps=1, gaps=gaps))
    gaps.run(~highest & gaps.closest(HIGHEST, HOPELESS), partial(_descend, steps=FIRST_STEPS))
    for share, steps, restarts in ROUNDS:
        gaps.run(gaps.closest(HIGHEST, share), partial(_descend, steps=steps), _random_start, restarts)


def _search_globally(gaps: Gaps) -> None:
    """Flat spots and local optima say nothing of the rest of the set. Where a glance at it does better, look harder."""
    threat, features = gaps.search.threat, gaps.search.x[0].numel()
    local, look = gaps.share.clone(), partial(_descend, steps=0)
    polish = partial(_descend, steps=POLISH_STEPS, size=POLISH_SIZE, jump=False, gaps=gaps)
    drawn = partial(best_of_draws, draws=DRAWS)
    if not has_ball(threat):
        gaps.run(gaps.closest(HIGHEST), polish, drawn)
        return
    gaps.run(gaps.closest(HIGHEST if features <= FEW_FEATURES else 1), look, partial(sweep, levels=COARSE_LEVELS))
    if features <= VERY_FEW_FEATURES:
        gaps.run(gaps.closest(HIGHEST), polish, drawn)
    rugged = gaps.improved_on(local)[:, None]
    gaps.run(rugged & gaps.closest(HIGHEST), polish, partial(sweep, levels=FINE_LEVELS))
    gaps.run(rugged & gaps.closest(HIGHEST, ROUNDS[1].share), polish, partial(sweep, levels=4 * FINE_LEVELS))
    _scout(gaps, from_afar, FAR_STARTS)
    _scout(gaps, partial(through_gates, draws=2 * DRAWS, most_features=VERY_FEW_FEATURES), 1)


def _scout(gaps: Gaps, start: Start, copies: int) -> None:
    """Try a long shot on a few examples. What it finds is a trait of the model, so then every example gets more."""
    standing, before = (~gaps.search.found).nonzero().squeeze(1), gaps.share.clone()
    scouts = torch.zeros_like(gaps.search.found)
    scouts[standing[:: max(len(standing) // SCOUTS, 1)]] = True
    wanted = gaps.closest(ALWAYS_TRIED if gaps.search.x[0].numel() <= FEW_FEATURES else 1)
    gaps.run(scouts[:, None] & wanted, partial(_descend, steps=0), start, copies)
    if (gaps.improved_on(before) | gaps.search.found)[standing].any():
        gaps.run(wanted, partial(_descend, steps=1), start, 4 * copies)


def _random_start(block: Block) -> None:
    block.offset = block.region.sample(block.search.generator)


@dataclass
class _Momentum:
    sum: Tensor

    def add(self, grad: Tensor) -> Tensor:
        return self.sum.mul_(MOMENTUM).addcdiv_(grad, grad.abs().sum(1, keepdim=True).clamp_min_(TINY))


def _descend(block: Block, steps: int, *, size: float = 1.0, jump: bool = True, gaps: Gaps | None = None) -> None:
    """A jump to the linearisation's optimum, which is exact for a linear model, then momentum and cosine decay.

    Without `jump`, the start is a good one already. With `gaps`, runs whose first step promises little end there.
    """
    region, momentum = block.region, block.track(_Momentum(block.region.zeros()))
    for step in range(steps + 1):
        if not block.visit(targeted_lead, gradient=step < steps):
            return
        block.remember_best()
        if step == steps:
            return
        heading = momentum.add(block.grad)
        if step or not jump:
            length = size * region.eps * (1 + math.cos(math.pi * step / steps)) / 2
            block.offset = region.step(block.offset, heading, block.full(length))
        else:
            block.offset = region.extreme(block.grad)
        if gaps is not None and step == 0:
            promised = block.value + (block.grad * (block.offset - block.best)).sum(1, keepdim=True)
            hopeful = (gaps.share_at(block, promised) <= HOPELESS) | (jump & (block.column < ALWAYS_TRIED))
            gaps.note(block, promised.masked_fill(hopeful[:, None], -math.inf))
            block.keep(hopeful)
            if not len(block):
                return
