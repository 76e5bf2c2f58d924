"""What changes over a run: the learning rate, the radius, and the attack's strength."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ironmargin.objectives import Objective
from ironmargin.objectives.base import changed
from ironmargin.training.config import TrainingConfig

ENOUGH_ATTACK_STEPS = 10  # catastrophic overfitting is a failure of attacks with fewer


@dataclass(frozen=True)
class Schedule:
    """Pure functions of the step and the epochs' figures, so that the checkpointed history is its whole state."""

    objective: Objective
    config: TrainingConfig
    total_steps: int

    def rate_factor(self, step: int) -> float:
        """A linear warm-up to 1, then half a cosine or a straight line down to 0."""
        warmup = round(self.config.warmup * self.total_steps)
        if step < warmup:
            return (step + 1) / warmup
        done = (step - warmup) / (self.total_steps - warmup)
        return (1 + math.cos(math.pi * done)) / 2 if self.config.decay == "cosine" else 1 - done

    def is_past(self, share: float, step: int) -> bool:
        return step >= share * self.total_steps

    def is_delayed(self, step: int) -> bool:
        """Whether this step comes before the attack starts, as the last one never does."""
        return step + 1 <= self.config.radius_delay * self.total_steps

    @property
    def _ramp_end(self) -> float:
        return min(1, self.config.radius_delay + self.config.radius_ramp)

    def objective_at(self, step: int, history: Sequence[Mapping[str, Any]]) -> Objective:
        objective = self.objective
        if history and (steps := history[-1]["next_attack_steps"]) != objective.attack_steps:
            objective = changed(objective, attack_steps=steps, attack_step_size=None)
        delay = self.config.radius_delay
        if self.is_delayed(step):
            return changed(objective, threat=objective.threat.with_eps(0), attack_steps=0, attack_step_size=None)
        if not self.is_past(self._ramp_end, step + 1):
            share = (step + 1 - delay * self.total_steps) / ((self._ramp_end - delay) * self.total_steps)
            objective = changed(objective, threat=objective.threat.with_eps(share * objective.threat.eps))
        return objective

    def next_attack_steps(self, history: Sequence[Mapping[str, Any]]) -> int:
        """More steps after an epoch that shows catastrophic overfitting; otherwise the same."""
        steps = history[-1]["attack_steps"] or self.objective.attack_steps  # none while the radius is delayed
        if not self.config.overfitting_guard or not self.objective.is_adversarial or steps >= ENOUGH_ATTACK_STEPS:
            return steps
        comparable = [
            epoch
            for epoch in history
            if "validation_robust_accuracy" in epoch
            and epoch["attack_steps"] == steps
            and self.is_past(self._ramp_end, epoch["step"])
        ]
        if comparable and comparable[-1] is history[-1] and _is_overfitting(comparable):
            return min(ENOUGH_ATTACK_STEPS, 2 * steps + 1)
        return steps


def _is_overfitting(epochs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether accuracy under PGD-40 has fallen away from accuracy under the training attack."""
    now, best = epochs[-1], max(epochs, key=lambda epoch: epoch["validation_robust_accuracy"])
    strong, weak = now["validation_robust_accuracy"], now["train_adversarial_accuracy"]
    fell = strong < min(0.6 * best["validation_robust_accuracy"], best["validation_robust_accuracy"] - 0.1)
    held = weak >= 0.9 * best["train_adversarial_accuracy"] and weak - strong > 0.25
    # Held-out clean accuracy as the ceiling keeps ordinary overfitting, as on a small set, from counting.
    never_robust = strong < 0.2 * weak and min(weak, now["validation_clean_accuracy"]) - strong > 0.4
    return (fell and held) or never_robust
