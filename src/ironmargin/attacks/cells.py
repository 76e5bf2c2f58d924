"""A search for models that are constant on boxes, as trees are. It needs only their scores."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ironmargin.attacks.scores import lead
from ironmargin.threats import Threat
from ironmargin.threats.base import rows

_VALUES_PER_CALL = 2**22  # a forest's cost is mostly for each call, so calls are made large
ROUNDS, WIDTH, EXTENSION = 100, 48, 10
_LOWEST_START = -5.0  # a forest's probability of 0 is a margin of any size, and says nothing of progress
_SPENT = 1 - 1e-6  # of the budget, which leaves room for rounding


@torch.no_grad()
def cells(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    thresholds: Tensor | None = None,
    rounds: int = ROUNDS,
) -> Tensor:
    """Climb the margin by moving a few features at a time, each to an end of its range or to anywhere within it.

    Small steps show nothing on a flat model, so every move is a jump. A round tries 48 points for each example
    that still stands, and a climb that has stalled starts again. Random numbers come from torch's global generator.

    Args:
        model: A function from inputs [B, ...] to logits [B, n].
        x, y: The inputs and their classes [B].
        threat: Any threat with `project`.
        thresholds: [features, most], sorted and filled up with infinity: where the trees split, if that is known.
            A move then goes only just past a threshold, which spares the budget under ℓ₂ and ℓ₁.

    Returns:
        The point of the highest margin that was found for each example, [B, ...].
    """
    step = max(1, _VALUES_PER_CALL // (WIDTH * math.prod(x.shape[1:])))
    parts = zip(x.split(step), y.split(step), strict=True)
    return torch.cat([_climb(model, inputs, labels, threat, thresholds, rounds) for inputs, labels in parts])


def _climb(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    threat: Threat,
    thresholds: Tensor | None,
    rounds: int,
) -> Tensor:
    def margins(points: Tensor, labels: Tensor) -> Tensor:
        logits = model(points).float()
        wrong = logits.argmax(1) != labels  # a tie goes to the first class, and forests do tie
        return lead(logits, labels, labels).nan_to_num(-math.inf) + wrong

    best, highest = x.clone(), margins(x, y)
    point, margin, stalled = best.clone(), highest.clone(), torch.zeros_like(y)
    patience = max(8, math.ceil(16 * rows(x).shape[1] / WIDTH))
    start = highest.clamp_min(_LOWEST_START)
    for done in range(EXTENSION * rounds):
        # Near misses go on for longer. The longer they have had, the nearer they must be.
        is_near = -highest < (highest - start) * rounds / max(done, 1)
        if not len(live := ((highest <= 0) & (is_near | (done < rounds))).nonzero()[:, 0]):
            break
        restarts = stalled[live] >= patience
        clean = x[live].repeat_interleave(WIDTH, 0)
        tried = _jumps(
            clean, point[live].repeat_interleave(WIDTH, 0), restarts.repeat_interleave(WIDTH), threat, thresholds
        )
        found, which = margins(tried, y[live].repeat_interleave(WIDTH)).view(-1, WIDTH).max(1)
        chosen = tried[torch.arange(len(live), device=x.device) * WIDTH + which]

        stalled[live] = (stalled[live] + 1).masked_fill(restarts | (found > margin[live]), 0)
        moves = restarts | (found >= margin[live])  # a level move may lead off a plateau
        point[live[moves]], margin[live[moves]] = chosen[moves], found[moves]
        better = found > highest[live]
        best[live[better]], highest[live[better]] = chosen[better], found[better]
    return best


def _jumps(x: Tensor, point: Tensor, restarts: Tensor, threat: Threat, thresholds: Tensor | None) -> Tensor:
    """Each point with some features drawn anew: mostly one or two, sometimes many, and half of them at a restart."""
    count, size = rows(x).shape

    def uniform(*shape: int) -> Tensor:
        return torch.rand(*shape, device=x.device, dtype=x.dtype)

    reach = rows((threat.eps * threat.unit(x)).expand_as(x))
    share = (size ** uniform(count, 1) ** 2 / size).masked_fill(restarts[:, None], 0.5)
    draws = uniform(count, size).masked_fill(reach == 0, 2)
    changed = (draws < share) | (draws == draws.amin(1, keepdim=True))
    fresh = (4 * uniform(count, size) - 2).clamp(-1, 1) * reach  # half of these are at an end
    flat, moved = rows(x), rows(point)
    if not math.isfinite(threat.p):
        return threat.project(x, torch.where(changed, flat + fresh, moved).view(x.shape))

    # The features share one budget, so a move may also be small, or give back what a feature has taken.
    kind, scale = uniform(count, size), 0.05 ** uniform(count, 1)
    fresh = torch.where(kind < 0.4, moved - flat + scale * fresh, scale * fresh).masked_fill(kind > 0.9, 0)
    fresh = rows((flat + fresh).view(x.shape).clamp(*threat.limits(x)))
    moved = _snapped(flat, torch.where(changed, fresh, moved), thresholds)
    # Shrinking all features would take each back over its threshold. The changed ones are paid for first.
    order = (uniform(count, size) - changed.to(x.dtype)).argsort(1)
    costs = ((moved - flat).abs() / reach).nan_to_num(0, 0).pow(threat.p).gather(1, order)
    left = (_SPENT - (costs.cumsum(1) - costs)).clamp_min(0)
    kept = torch.empty_like(flat).scatter(1, order, (left / costs).nan_to_num(1).clamp_max(1) ** (1 / threat.p))
    moved = _snapped(flat, torch.where(kept < 1, flat + kept * (moved - flat), moved), thresholds).view(x.shape)
    # Projecting rounds, and a point just past a threshold cannot bear that.
    if (outside := ~threat.contains(x, moved)).any():
        moved[outside] = threat.project(x[outside], moved[outside])
    return moved


def _snapped(x: Tensor, point: Tensor, thresholds: Tensor | None) -> Tensor:
    """The point nearest to x [B, D] among those on the same side of every threshold as `point`."""
    if thresholds is None:
        return point
    far = thresholds.new_full((len(thresholds), 1), math.inf)
    edges = torch.cat([-far, thresholds, far], 1).to(x.device)
    # One step of float32 clears a threshold, whether its library compares by < or ≤, in float32 or float64.
    above, below = (edges.nextafter(side.to(x.device)).to(x.dtype) for side in (far, -far))
    values = point.T.contiguous()
    floor = above.gather(1, torch.searchsorted(above, values, right=True) - 1).T
    ceiling = below.gather(1, torch.searchsorted(below, values)).T
    return torch.where(point > x, floor.maximum(x), ceiling.minimum(x))
