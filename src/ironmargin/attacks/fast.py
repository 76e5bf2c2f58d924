"""The later stages of `fast`: FAB and Square, for as long as each example gives them a reason to go on."""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ironmargin.attacks.classes import HIGHEST
from ironmargin.attacks.fab import follow_boundary
from ironmargin.attacks.search import Block, Search
from ironmargin.attacks.square import search_square
from ironmargin.threats import L2, Threat
from ironmargin.threats.lp import is_standard

FAB_STEPS = 100
# A FAB run has settled when, for so many steps, its plane is about as far away as its point, and both are out of reach.
CALM_STEPS, AGREEMENT, BEYOND = 3, 0.35, 1.1
QUERIES = 1500
PACE = 3  # how much sooner than in the full attack the windows shrink
# After so many queries, an example goes on if its margin is at most this share of the clean one.
LINF_SHARES = {20: 0.9, 50: 0.7, 100: 0.55, 200: 0.35, 400: 0.18, 800: 0.05}
OTHER_SHARES = {50: 0.95, 100: 0.85, 200: 0.7, 400: 0.6, 800: 0.35}  # their progress comes later, and in jumps

FAB_BUDGET = {"targets": HIGHEST, "most_steps": FAB_STEPS, "agreement": AGREEMENT, "calm_steps": CALM_STEPS}


@dataclass
class _Calm:
    steps: Tensor


def search_boundaries(search: Search) -> None:
    """FAB, for as long as each run has not settled on a boundary beyond the radius.

    A model trained against ℓ∞ often hides from local gradients the few large changes that other norms allow. FAB finds
    them from outside the ball. On such a model its planes keep missing the boundary, and on others they soon agree.
    """
    threat = search.threat
    geometry = threat if is_standard(threat) else L2(threat.eps, bounds=threat.bounds, scale=threat.scale)
    for block in search.blocks(search.rivals(HIGHEST), geometry=geometry):
        follow_boundary(block, FAB_STEPS, partial(_drop_settled, block, block.track(_Calm(block.full(0)))))


def _drop_settled(block: Block, calm: _Calm, length: Tensor, estimate: Tensor, radii: Tensor) -> None:
    agrees = (estimate - length).abs() <= AGREEMENT * length
    calm.steps = (calm.steps + 1) * (agrees & (radii * (estimate / length).clamp_max(1) > BEYOND))
    block.keep_soon(calm.steps[:, 0] < CALM_STEPS)


def search_closest(search: Search) -> None:
    """Square, for as long as each example's margin keeps falling fast enough to reach zero."""
    search_square(search, queries=QUERIES, pace=PACE, shares=_shares(search.threat))


def square_budget(threat: Threat) -> dict[str, object]:
    """The gradient-free stage's budget, as JSON values."""
    return {"queries": QUERIES, "shares": {str(query): share for query, share in _shares(threat).items()}}


def _shares(threat: Threat) -> dict[int, float]:
    return LINF_SHARES if threat.p == math.inf else OTHER_SHARES
