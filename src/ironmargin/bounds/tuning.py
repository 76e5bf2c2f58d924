"""Raising bounds by gradient ascent on their free parameters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def ascend(
    bound: Callable[[], Tensor],
    parameters: Sequence[Tensor],
    rates: Sequence[Tensor | float],
    project: Callable[[], object],
    steps: int,
) -> Tensor:
    """The best value that each bound takes under projected Adam. Every iterate's bound is sound, so any may be kept.

    The rates fall to a tenth over the steps. Adam's memory is short, since the steps are few.
    """
    moments = [(torch.zeros_like(parameter), torch.zeros_like(parameter)) for parameter in parameters]
    values = []
    for step in range(steps):
        with torch.enable_grad():
            value = bound()
        values.append(value.detach())
        grads = torch.autograd.grad(value, parameters, torch.ones_like(value), materialize_grads=True)
        size = 0.1 ** (step / steps) * (1 - 0.9 ** (step + 1)) ** 0.5 / (1 - 0.5 ** (step + 1))
        with torch.no_grad():
            for parameter, grad, (mean, square), rate in zip(parameters, grads, moments, rates, strict=True):
                mean.lerp_(grad, 0.5)
                square.lerp_(grad.square(), 0.1)
                parameter.addcdiv_(mean * rate, square.sqrt().add_(1e-12), value=size)
            project()
    with torch.no_grad():
        return torch.stack([*values, bound()]).nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(0)
