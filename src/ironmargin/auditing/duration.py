"""A guess at how long an audit will take, from the time of one pass of the model and the attacks' usual costs."""

import time
from collections.abc import Callable

import torch

from ironmargin.attacks.suites import black_box_suite, suite
from ironmargin.attacks.verifier import Verifier
from ironmargin.auditing.agenda import Agenda, Trial
from ironmargin.auditing.measuring import Bench
from ironmargin.auditing.proving import proof_work
from ironmargin.evaluation.black_box import is_black_box, thresholds_of
from ironmargin.evaluation.schedule import schedule
from ironmargin.runs.examples import Examples
from ironmargin.runtime.borrow import borrowed

_TIMED = 32
_SURVIVING = 0.6  # the share of examples that an attack usually leaves for the next
_SECONDS_A_ROUND = 1e-3  # the searches' own work between two calls of the model
_SECONDS_A_VALUE = 4e-8  # and on each value of an input, or a corruption's
_MULTIPLY_ADDS_A_SECOND = 8e9


def estimate(bench: Bench, agenda: Agenda) -> float:
    """In seconds. It cannot know how soon the model will give way, so it may be out by a factor of three."""
    candidate, model = bench.candidate, bench.candidate.subject.model
    first, count = Examples(candidate.examples).peek(_TIMED).to(bench.world.device), len(candidate.examples)
    with borrowed(model, bench.world.device) as forward:
        verifier = Verifier(forward, _TIMED)
        one_pass = _least_time(lambda: verifier.logits(first).cpu()) / len(first)
        correct = max(float((verifier.answer(first).predicted == first.y).float().mean()), 1 / len(first))
    if bench.world.device.type == "cpu":
        one_pass += _SECONDS_A_VALUE * first.x[0].numel()

    def attacking(trial: Trial) -> float:
        threat, protocol = trial.threat, trial.entry.protocol
        if is_black_box(model) and bench.surrogate is None and threat.can_project and protocol != "none":
            stages = black_box_suite(protocol, threat, first.x, thresholds_of(model))
        else:
            like = "autoattack" if protocol == "reference" else protocol
            stages = suite(like, threat, n_classes=len(candidate.sample.class_names))
        steps = schedule(stages.followed_by(trial.attacks), threat.eps, ())
        passes = sum(step.weight * _SURVIVING ** min(number + 1, 2) for number, step in enumerate(steps))
        return passes * (count * correct * one_pass + _SECONDS_A_ROUND)

    def proving(trial: Trial) -> float:
        each = proof_work(candidate, trial) / _MULTIPLY_ADDS_A_SECOND + trial.entry.proof_seconds / 2
        return count * correct * _SURVIVING * each

    waiting = [trial for trial in agenda.trials if not bench.is_done(trial)]
    seconds = sum(attacking(trial) + (proving(trial) if trial.wants_proof else 0) for trial in waiting)
    seconds += (1 + len(agenda.corruptions)) * count * one_pass if waiting or not agenda.trials else 0
    return seconds / bench.world.size


@torch.no_grad()
def _least_time(work: Callable[[], object]) -> float:
    """Of three tries, since the first sets the kernels up."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
