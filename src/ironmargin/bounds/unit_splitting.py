"""Tuned slopes (α-CROWN, Xu et al. 2021), then branch and bound on the activations (β-CROWN, Wang et al. 2021).

A case confines some units to a part of their range. That gives them closer lines, and each such constraint enters the
bound with a Lagrange multiplier. The cases cover the region, so the least of their bounds holds on all of it.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ironmargin.bounds.activations import Activation, Lines, ReLU
from ironmargin.bounds.coefficients import Coefficients, dot, flat
from ironmargin.bounds.crown import Relaxation, Relaxed, rows_at_once
from ironmargin.bounds.tiles import footprint
from ironmargin.bounds.tuning import ascend

_FIRST_STEPS, _STEPS = 20, 6
_SLOPE_RATE, _MULTIPLIER_RATE = 0.3, 0.5
_CANDIDATES = 3
_MOST_CASES_AT_ONCE = 32


class _Cases(NamedTuple):
    """For each case: its function of the logits, [G, n]; its bound, [G]; and the state of the open units, [G, U]."""

    row: Tensor
    bound: Tensor
    lower: Tensor
    upper: Tensor
    slope: Tensor
    multiplier: Tensor

    def at(self, index: Tensor | slice) -> "_Cases":
        return _Cases(*(values[index] for values in self))

    def joined(self, other: "_Cases") -> "_Cases":
        return _Cases(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


@dataclass(frozen=True)
class _Units:
    """One activation's open units: where they are in the flattened layer, and their columns in a case."""

    position: int
    layer: Activation
    places: Tensor
    columns: slice
    stable_slope: Tensor


@dataclass
class _CaseLines:
    """An activation's lines in a batch of cases. It keeps the coefficients that reached it, to choose a split by."""

    units: _Units
    lines: Lines
    multiplier: Tensor
    reached: Tensor | None = None

    def backward(self, a: Coefficients, examples: Tensor | slice) -> tuple[Coefficients, Tensor]:
        values = a.dense(self.units.layer.shape)
        rows = flat(values)
        self.reached = rows.index_select(2, self.units.places)
        before, constant = self.lines.backward(Coefficients(self.reached), slice(None))
        rows = (rows * self.units.stable_slope).index_copy_(2, self.units.places, before.values - self.multiplier)
        return Coefficients(rows.view(values.movedim(2, -1).shape).movedim(-1, 2)), constant


class _Problem:
    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation, self.units = relaxation, []
        columns: list[Tensor] = []
        for position, layer in enumerate(relaxation.network.layers):
            if isinstance(layer, Activation):
                source = layer.inputs[0]
                z, lower, upper = (flat(t[None])[0, 0] for t in (relaxation.values[source], *relaxation.ranges[source]))
                is_relu = torch.full_like(z, isinstance(layer, ReLU))
                # A stable unit's line passes through its clean value, and needs no offset.
                stable = (is_relu > 0) & (((lower >= 0) & (z >= 0)) | ((upper <= 0) & (z <= 0)))
                places, start = (~stable).nonzero().flatten(), sum(part.shape[1] for part in columns)
                span = slice(start, start + len(places))
                self.units.append(_Units(position, layer, places, span, (upper > 0).to(z.dtype)))
                columns.append(torch.stack([z, lower, upper, is_relu])[:, places])
        self.z, self.lower, self.upper, is_relu = torch.cat([relaxation.region.x.new_zeros(4, 0), *columns], 1)
        self.is_relu = is_relu > 0

    def first_cases(self, rows: Tensor, bounds: Tensor) -> _Cases:
        states = (self.lower, self.upper, (self.upper > -self.lower).to(rows.dtype), torch.zeros_like(self.z))
        return _Cases(rows, bounds, *(state.repeat(len(rows), 1) for state in states))

    def lines(self, cases: _Cases) -> list[Lines]:
        parts = ((units.layer, units.columns) for units in self.units)
        return [f.lines(self.z[None, None, c], cases.lower[:, None, c], cases.upper[:, None, c]) for f, c in parts]

    def bound(self, cases: _Cases, lines: list[Lines]) -> tuple[Tensor, list[_CaseLines]]:
        relaxation, last = self.relaxation, len(self.relaxation.values) - 1
        relaxed = []
        for units, usual in zip(self.units, lines, strict=True):
            if isinstance(units.layer, ReLU):
                slope = cases.slope[:, None, units.columns]
                offset = ReLU.offset_below(self.z[units.columns], slope)
                usual = Lines(slope, offset, usual.upper_slope, usual.upper_offset)
            relaxed.append(_CaseLines(units, usual, cases.multiplier[:, None, units.columns]))
        stand_ins: dict[int, Relaxed] = relaxation.lines | {each.units.position: each for each in relaxed}
        at_input, constant = relaxation.to_input(last, Coefficients(cases.row[:, None]), slice(None), stand_ins)
        # Within the case, μ·(z − end) ≥ 0 for the lower end if μ > 0, and for the upper end if μ < 0.
        at_lower = (cases.multiplier > 0) | ((cases.multiplier == 0) & (cases.lower > self.lower))
        constraints = (cases.multiplier * (torch.where(at_lower, cases.lower, cases.upper) - self.z)).sum(1)
        change = (constant + relaxation.region.minimum(at_input)).squeeze(1) + constraints
        return dot(cases.row[:, None], relaxation.values[last][None]).squeeze(1) + change, relaxed

    def reached(self, cases: _Cases, lines: list[Lines]) -> Tensor:
        reached = [each.reached for each in self.bound(cases, lines)[1] if each.reached is not None]
        return torch.cat([cases.slope[:, None, :0], *reached], 2)[:, 0]

    def tuned(self, cases: _Cases, steps: int) -> _Cases:
        lines = self.lines(cases)
        scale = self.reached(cases, lines).abs()
        slope, multiplier = cases.slope.clone().requires_grad_(), cases.multiplier.clone().requires_grad_()
        tuning = cases._replace(slope=slope, multiplier=multiplier)
        least = torch.where(cases.upper < self.upper, -torch.inf, 0).to(slope)
        most = torch.where(cases.lower > self.lower, torch.inf, 0).to(slope)
        best = ascend(
            lambda: self.bound(tuning, lines)[0],
            [slope, multiplier],
            [_SLOPE_RATE, _MULTIPLIER_RATE * scale],
            lambda: (slope.clamp_(0, 1), multiplier.clamp_(least, most)),
            steps,
        )
        return cases._replace(bound=torch.fmax(cases.bound, best), slope=slope.detach(), multiplier=multiplier.detach())

    def halves(self, cases: _Cases, column: Tensor) -> _Cases:
        """Each case with one unit, [G], cut in two: a ReLU at 0, a curve in the middle. Lower halves come first."""
        index, is_relu = (torch.arange(len(column), device=column.device), column), self.is_relu[column]
        cut = ((cases.lower[index] + cases.upper[index]) / 2).masked_fill(is_relu, 0)
        zeros = torch.zeros_like(cut)
        below = cases._replace(upper=cases.upper.index_put(index, cut), slope=cases.slope.index_put(index, zeros))
        above = cases._replace(lower=cases.lower.index_put(index, cut), slope=cases.slope.index_put(index, zeros + 1))
        return below.joined(above)

    def split(self, cases: _Cases) -> _Cases | None:
        """Try the units whose lines cost the most, and take the best. None if some case has nothing left to split."""
        lines = self.lines(cases)
        reached = self.reached(cases, lines)
        gaps = torch.cat([(each.upper_offset - each.lower_offset)[:, 0] for each in lines], 1)
        below, above = cases.lower.clamp_max(0), cases.upper.clamp_min(0)
        # A tuned slope can make up for a ReLU's lower line, but nothing does for its chord.
        chords = (-below * above / (above - below)).nan_to_num() * torch.where(reached < 0, 1, 0.05)
        cost = torch.where(self.is_relu, chords, gaps) * (reached.abs() + 1e-12)
        costs, candidates = cost.topk(min(_CANDIDATES, cost.shape[1]), 1)
        if not bool((costs[:, 0] > 0).all()):
            return None
        trials = (self.halves(cases, column) for column in candidates.T)
        merit = torch.stack([self.bound(trial, self.lines(trial))[0].view(2, -1).amax(0) for trial in trials], 1)
        best = merit.masked_fill(~(costs > 0), -torch.inf).argmax(1, keepdim=True)
        return self.halves(cases, candidates.gather(1, best).squeeze(1))


def split_units(relaxation: Relaxation, rows: Tensor, bounds: Tensor, goal: float, deadline: float) -> Tensor:
    """Raise one example's bounds, [k], on functions of the logits, [k, n], past the goal. Returns the least of them.

    The slopes are tuned once even if the deadline has passed.
    """
    problem = _Problem(relaxation)
    if not len(problem.z):
        return bounds.min()
    widest = footprint(relaxation.network, len(relaxation.values) - 1).widest
    batch = max(1, min(_MOST_CASES_AT_ONCE, rows_at_once(2 * widest, rows.device)))
    settled = [bounds[bounds > goal]]
    waiting: list[_Cases] = []

    def file(cases: _Cases) -> None:
        settled.append(cases.bound[cases.bound > goal])
        waiting.extend(cases.at(part) for part in (~(cases.bound > goal)).nonzero().flatten().split(batch) if len(part))

    for part in (~(bounds > goal)).nonzero().flatten().split(2 * batch):
        if len(part):
            file(problem.tuned(problem.first_cases(rows[part], bounds[part]), _FIRST_STEPS))
    # Depth first, so that memory grows with the depth and not with the time.
    while waiting and time.monotonic() < deadline:
        if len(waiting) > 1 and len(waiting[-1].row) + len(waiting[-2].row) <= batch:
            waiting.append(waiting.pop().joined(waiting.pop()))
        elif (halves := problem.split(waiting[-1])) is None:
            break
        else:
            waiting.pop()
            file(problem.tuned(halves, _STEPS))
    return torch.cat([*settled, *(cases.bound for cases in waiting)]).min()
