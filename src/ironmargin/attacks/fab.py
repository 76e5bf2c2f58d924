"""The targeted fast adaptive boundary attack: Croce and Hein (2020), "Minimally distorted adversarial examples"."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ironmargin.attacks.scores import targeted_lead
from ironmargin.attacks.search import Block, Search, check_count, run_alone
from ironmargin.runtime.guards import Model
from ironmargin.threats import Threat
from ironmargin.threats.geometry import FAR, TINY, concave_root, steepest_first
from ironmargin.threats.lp import require_standard
from ironmargin.threats.regions import Ball

MOST_BIAS = 0.1  # α_max
OVERSHOOT = 1.05  # η
RETREAT = 0.9  # β


def fab(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    targets: int = 9,
    steps: int = 100,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Targeted FAB (Croce and Hein 2020): the nearest misclassified point that it finds, if that is within eps.

    Each step linearises h_t − h_y, and moves just past that plane with a bias towards x. It aims at the `targets`
    highest-scoring wrong classes, and gives the nearest point over all of them, so a large eps measures the distance
    to the decision boundary. Where nothing is within eps, it gives x. It works for Linf, L2 and L1, and draws nothing
    at random. x is [B, ...], y is [B], and the result is like x.
    """
    check_count("targets", targets)
    check_count("steps", steps)
    attack = partial(search_fab, targets=targets, steps=steps, nearest=True)
    return run_alone(attack, model, x, y, threat, generator=generator)


def search_fab(search: Search, *, targets: int, steps: int, nearest: bool = False) -> None:
    """Run FAB on every example still standing, until it is within eps or, with `nearest`, to the end."""
    require_standard(search.threat, "FAB", "apgd")
    distance = torch.full_like(search.error, torch.inf, dtype=search.x.dtype)
    for block in search.blocks(search.rivals(targets)):
        follow_boundary(block, steps, nearest=nearest)
        if nearest:  # nothing is offered, so every example stays in the search
            owner, reached = block.state.owner, block.state.distance[:, 0]
            distance.scatter_reduce_(0, owner, reached, "amin")
            block.keep((reached == distance[owner]) & (reached <= search.threat.eps))
            block.finish(block.state.best)


def follow_boundary(
    block: Block, steps: int, *, nearest: bool = False, review: Callable[[int], None] | None = None
) -> None:
    """FAB on one block, whose region is a `Ball`, though not necessarily that of the search's threat.

    `review` is called with the number of steps taken, and may drop runs. It finds in the state the last point's
    `length`, the `estimate` of the boundary's distance that its plane gave, and its `radii` in the threat's own norm.
    """
    s, ball, threat = block.state, block.region, block.search.threat
    assert isinstance(ball, Ball)
    s.offset = ball.zeros()
    if nearest:
        s.best, s.distance = ball.zeros(), block.full(torch.inf)
    for step in range(steps + 1):
        block.read(targeted_lead, gradient=step < steps)
        s.crossed, s.length = s.suspect[:, None], ball.norm(s.offset)
        if nearest:
            closer = s.crossed & (s.length < s.distance)
            s.best.lerp_(s.offset, closer.to(s.length.dtype))
            s.distance = torch.where(closer, s.length, s.distance)
        else:
            own = s.length if ball.threat is threat else threat.norm(ball.point(s.offset) - ball.x)[:, None]
            # A point that only its overshoot took out of the ball may still fool the model once projected.
            s.radii = own / threat.eps
            s.suspect = s.suspect & (s.radii[:, 0] <= OVERSHOOT)
            block.drop_broken()
        if step < steps and len(block):
            s.offset, s.estimate = _advance(ball, s.offset, s.value, s.slope, s.crossed)
            if review is not None:
                review(step + 1)
        if not len(block):
            return


def _advance(ball: Ball, offset: Tensor, value: Tensor, slope: Tensor, crossed: Tensor) -> tuple[Tensor, Tensor]:
    """One step from the lead and its slope at `offset`, and the distance from the example to that plane.

    The paper steps back from a misclassified point and linearises there. Keeping the plane of the point just read,
    which lies nearer the boundary, saves one of its two passes through the model.
    """
    peak = slope.abs().amax(1, keepdim=True).clamp_min_(TINY)
    normal, value = slope / peak, (value / peak).nan_to_num(0).clamp_(-FAR, FAR)
    gained = (normal * offset).sum(1, keepdim=True)
    retreat = torch.where(crossed, RETREAT, 1).to(offset.dtype)
    offset = offset * retreat
    plane = Plane(normal, ball.threat.p)
    from_here = plane.shortest_move((1 - retreat) * gained - value, ball.down - offset, ball.up - offset)
    from_origin = plane.shortest_move(gained - value, ball.down, ball.up)
    here, origin = ball.norm(from_here), ball.norm(from_origin)
    bias = (here / (here + origin).clamp_min(TINY)).clamp_max(MOST_BIAS)
    offset.add_(from_here, alpha=OVERSHOOT).lerp_(from_origin.mul_(OVERSHOOT), bias)
    return offset.clamp_(ball.down, ball.up), origin


class Plane:
    """Planes with the given normals, [B, D], whose largest entries are about 1, and distances in ℓp."""

    def __init__(self, normal: Tensor, p: float) -> None:
        self.normal, self.p = normal, p
        self.heading = normal if p == 2 else normal.sign()
        self.rate = (normal * self.heading).sum(1, keepdim=True).clamp_min_(1)

    def shortest_move(self, rise: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """The shortest δ with ⟨normal, δ⟩ = rise and down ≤ δ ≤ up, or the δ that comes closest to that rise."""
        way, goal = rise.sign(), rise.abs()
        if self.p == 1:
            sign = self.heading * way
            room = torch.maximum(sign * up, sign * down)
            return steepest_first(self.normal.abs(), room, goal, weighted=True).mul_(sign)
        move = torch.empty_like(self.normal)

        def moved(t: Tensor) -> Tensor:
            return torch.mul(self.heading, t * way, out=move).clamp_(down, up)

        def risen(t: Tensor) -> Tensor:
            return moved(t).mul_(self.normal).sum(1, keepdim=True) * way

        return moved(concave_root(risen, goal, goal / self.rate, tolerance=2e-3))
