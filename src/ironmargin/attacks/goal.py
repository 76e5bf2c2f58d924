"""An attacker who wants one class, as an attack on two: that class, and all the others together."""

import math

import torch
from torch import Tensor

from ironmargin.errors import InputError
from ironmargin.runtime.borrow import Classifier

_TIE = 1e-6


def check_goal(goal: int, n_classes: int) -> None:
    if goal >= n_classes:
        raise InputError(f"The attacker's goal is class {goal}, but the model has classes 0 to {n_classes - 1}.")


def is_attacked(y: Tensor, goal: int) -> Tensor:
    """Which examples have another class than the goal, for class indices [B] or probabilities [B, n]."""
    return (y.argmax(1) if y.is_floating_point() else y) != goal


def towards(forward: Classifier, goal: int | None) -> Classifier:
    """The model with the logits (max_{j≠goal} h_j, h_goal). Any attack on its class 0 then aims for the goal."""
    if goal is None:
        return forward

    def two_classes(*inputs: Tensor) -> Tensor:
        logits = forward(*inputs)
        check_goal(goal, logits.shape[1])
        is_goal = torch.arange(logits.shape[1], device=logits.device) == goal
        others, wanted = logits.masked_fill(is_goal, -math.inf).amax(1), logits[:, goal]
        # A tie goes to the first class, and forests do tie.
        wins_a_tie = (logits.argmax(1) == goal) & (wanted == others)
        return torch.stack([others, wanted + wins_a_tie * _TIE * (1 + wanted.detach().abs())], 1)

    return two_classes
