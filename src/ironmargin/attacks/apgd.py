"""Auto-PGD: Croce and Hein (2020) for ℓ∞ and ℓ₂, and Croce and Hein (2021) for ℓ₁."""

import math
from functools import partial

import torch
from torch import Tensor

from ironmargin.attacks import scores
from ironmargin.attacks.scores import Score
from ironmargin.attacks.search import Block, Search, check_count, run_alone
from ironmargin.errors import InputError, check_choice
from ironmargin.runtime.guards import Model
from ironmargin.threats import Threat
from ironmargin.threats.regions import L1Ball

# Each loss, untargeted and targeted.
LOSSES: dict[str, tuple[Score, Score | None]] = {
    "cross-entropy": (scores.cross_entropy, None),
    "dlr": (scores.dlr, scores.targeted_dlr),
    "margin": (scores.lead, scores.targeted_lead),
}
UPDATE_WEIGHT = 0.75  # α
LEAST_SUCCESS = 0.75  # ρ
L1_RADII = ((3, 0.3), (2, 0.3), (1, 0.4))  # multiples of eps, and their shares of the steps


def apgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    loss: str = "cross-entropy",
    targets: int | None = None,
    steps: int = 100,
    restarts: int = 1,
    gradient_samples: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Auto-PGD (Croce and Hein 2020, 2021): PGD with momentum, whose step starts at 2 · eps and halves on a stall.

    `loss` is "cross-entropy", "dlr" or "margin". With `targets`, the last two aim at that many of the highest-scoring
    wrong classes in turn: `loss="dlr", targets=9` is APGD-T. With under four classes, "dlr" means "margin". For a
    random model, `gradient_samples` passes are averaged. Under ℓ₁ the steps are sparse, and the radius shrinks from
    3 · eps. It works for every threat. x is [B, ...], y is [B], and the result is like x.
    """
    check_choice("loss", loss, LOSSES)
    check_count("steps", steps)
    check_count("restarts", restarts)
    if targets is not None:
        check_count("targets", targets)
        if LOSSES[loss][1] is None:
            raise InputError('Cross-entropy has no targeted form here. With targets, use loss="dlr" or "margin".')
    attack = partial(search_apgd, loss=loss, targets=targets, steps=steps, restarts=restarts)
    return run_alone(attack, model, x, y, threat, generator=generator, gradient_samples=gradient_samples)


def search_apgd(search: Search, *, loss: str, targets: int | None, steps: int, restarts: int) -> None:
    """Run APGD on every example still standing."""
    if loss == "dlr" and search.target.n_classes < scores.DLR_CLASSES:
        loss = "margin"
    score = LOSSES[loss][targets is not None]
    assert score is not None
    aims = search.y[:, None] if targets is None else search.rivals(targets)
    for block in search.blocks(aims.repeat_interleave(restarts, 1)):
        run = _sparse_run if isinstance(block.region, L1Ball) else _dense_run
        if run(block, score, steps):
            block.finish(block.state.best)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which halving is considered, each with the number of steps since the one before."""
    interval, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found, step = {}, interval
    while step < steps:
        found[step] = interval
        interval = max(interval - shrink, least)
        step += interval
    return found


def _remember_best(block: Block) -> None:
    s = block.state
    improved = block.remember_best()
    s.best_slope = s.best_slope.lerp_(s.slope, improved) if hasattr(s, "best_slope") else s.slope.clone()


def _return_to_best(block: Block, wanted: Tensor) -> None:
    s, weight = block.state, wanted.to(block.state.offset.dtype)
    s.offset, s.slope = s.offset.lerp(s.best, weight), s.slope.lerp(s.best_slope, weight)


def _dense_run(block: Block, score: Score, steps: int) -> bool:
    s, region, intervals = block.state, block.region, checkpoints(steps)
    s.offset = s.previous = region.sample(block.search.generator)
    if not block.visit(score):
        return False
    _remember_best(block)
    s.size, s.rises = block.full(2 * region.eps), block.full(0)
    s.checked_top, s.halved = s.top, torch.ones_like(s.top, dtype=torch.bool)
    for step in range(1, steps + 1):
        moved = region.step(s.offset, s.slope, s.size)
        if step > 1:  # x + α(z − x) + (1 − α)(x − previous)
            moved.sub_(s.offset).mul_(UPDATE_WEIGHT).add_(s.offset, alpha=2 - UPDATE_WEIGHT)
            moved = region.project(moved.sub_(s.previous, alpha=1 - UPDATE_WEIGHT))
        s.previous, s.offset, s.last_value = s.offset, moved, s.value
        if not block.visit(score, gradient=step < steps):
            return False
        _remember_best(block)
        s.rises += s.value > s.last_value
        if step in intervals:
            s.halved = (s.rises < LEAST_SUCCESS * intervals[step]) | (~s.halved & (s.top <= s.checked_top))
            s.size, s.rises, s.checked_top = torch.where(s.halved, s.size / 2, s.size), block.full(0), s.top
            _return_to_best(block, s.halved)
    return True


def _sparse_run(block: Block, score: Score, steps: int) -> bool:
    s, region, eps = block.state, block.region, block.region.eps
    s.offset = region.sample(block.search.generator)
    early = [(multiple, int(share * steps)) for multiple, share in L1_RADII[:-1]]
    for multiple, count in [*early, (1, steps - sum(count for _, count in early))]:
        if count == 0:
            continue
        region.eps = multiple * eps
        s.offset = region.project(vars(s).pop("best", s.offset))
        if not _sparse_phase(block, score, count, inside=multiple == 1):
            return False
    return True


def _sparse_phase(block: Block, score: Score, steps: int, *, inside: bool) -> bool:
    """Steps on the k steepest features, where k follows the best point's sparsity."""
    s, region = block.state, block.region
    assert isinstance(region, L1Ball)
    features, interval = s.offset.shape[1], math.ceil(0.04 * steps)
    s.size = block.full(region.eps)
    s.count = (_support(s.offset) / 1.5).clamp_max(0.2 * features)
    for step in range(steps + 1):
        block.read(score, gradient=step < steps)
        if inside and not block.drop_broken():
            return False
        _remember_best(block)
        if step == steps:
            break
        if step and step % interval == 0:
            count = _support(s.best) / 1.5
            sparser = count < 0.95 * s.count
            s.size = torch.where(sparser, region.eps, (s.size / 1.5).clamp_min(region.eps / 10))
            s.count = count
            _return_to_best(block, sparser)
        # A feature that already sits on the bound it is pushed towards would waste its share of the step.
        sign = s.slope.sign()
        steepness = (region.room(sign) - sign * s.offset).sign_().clamp_min_(0).mul_(s.slope.abs())
        counts = s.count.ceil().clamp(1, features).long()
        least = steepness.topk(int(counts.max())).values.gather(1, counts - 1)
        sign.mul_(steepness.sign()).mul_(steepness.ge_(least))
        s.offset = region.project(sign.mul_(s.size / _support(sign).clamp_min(1)).add_(s.offset))
    return True


def _support(offset: Tensor) -> Tensor:
    return offset.sign().abs_().sum(1, keepdim=True)
