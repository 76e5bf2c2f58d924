"""An epoch's figures: the line of metrics.jsonl, and what the user is told."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ironmargin.formatting import counted
from ironmargin.objectives import Objective


@dataclass(frozen=True)
class Validation:
    """Held-out figures of the current weights. Checkpoints are compared by `rank`, and a tie goes to the later."""

    figures: dict[str, float]
    rank: list[float]
    collapsed: bool


def training_figures(sums: Mapping[str, float], steps: int, objective: Objective) -> dict[str, Any]:
    count = sums["examples"]
    figures = {
        "eps": objective.threat.eps,
        "attack_steps": objective.attack_steps,
        "loss": (sums["clean_loss"] + sums["adversarial_loss"]) / count,
        "clean_loss": sums["clean_loss"] / count,
        "adversarial_loss": sums["adversarial_loss"] / count,
        "gradient_norm": sums["gradient_norm"] / steps,
    }
    if objective.uses_clean_logits or not objective.is_adversarial:
        figures["train_clean_accuracy"] = sums["clean_correct"] / count
    if objective.is_adversarial:
        figures["train_adversarial_accuracy"] = sums["adversarial_correct"] / count
    return figures


def describe_epoch(epoch: Mapping[str, Any], epochs: int) -> str:
    line = f"Epoch {epoch['epoch']:>{len(str(epochs))}}/{epochs}  loss {epoch['loss']:#.4g}"
    if "validation_robust_accuracy" in epoch:
        clean, robust = epoch["validation_clean_accuracy"], epoch["validation_robust_accuracy"]
        line += f"  held out: {clean:6.1%} clean, {robust:6.1%} robust"
        if balanced := epoch.get("validation_balanced_robust_accuracy"):
            line += f", {balanced:6.1%} balanced robust"
        if epoch["best"]:
            line += "  (best so far)"
    return line


COLLAPSE_WARNING = (
    "The model has collapsed: it predicts one class for every held-out example. Lower training.lr, or lengthen "
    "training.warmup or training.radius_ramp. If the objective has a nu or a beta, lower that. With sup-margin, start "
    "from trained --weights."
)


def describe_overfitting(epoch: Mapping[str, Any], epochs: int) -> str:
    now, more = counted(epoch["attack_steps"], "attack step"), epoch["next_attack_steps"]
    cure = f"Going from {now} to {more}."
    if epoch["epoch"] == epochs:
        cure = f"No epoch is left to repair that. Train again with objective.attack_steps={more}."
    return (
        f"Catastrophic overfitting: {epoch['train_adversarial_accuracy']:.0%} of examples withstand the training "
        f"attack, but only {epoch['validation_robust_accuracy']:.0%} withstand PGD-40. {cure}"
    )
