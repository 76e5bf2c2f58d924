"""Adversarial weight perturbation (Wu, Xia and Wang 2020)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ironmargin.runtime.world import World


def weight_gradients(losses: Iterable[Tensor], weights: Sequence[nn.Parameter], world: World) -> list[Tensor]:
    """The gradient of the sum of the losses over all processes, leaving `.grad` alone."""
    totals = [torch.zeros_like(weight) for weight in weights]
    for loss in losses:
        torch._foreach_add_(totals, torch.autograd.grad(loss, weights, materialize_grads=True))
    # An overflow in float16 must not reach the weights, and from there BatchNorm's statistics.
    return [world.sum(total).nan_to_num_(0, 0, 0) for total in totals]


@contextmanager
def perturbed_weights(weights: Sequence[nn.Parameter], gradients: Sequence[Tensor], gamma: float) -> Iterator[None]:
    """Inside the block each layer's w is w + γ·‖w‖·g/‖g‖. Afterwards it is exactly w again."""
    values = [weight.detach() for weight in weights]
    kept = [value.clone() for value in values]
    try:
        for value, gradient in zip(values, gradients, strict=True):
            value.add_(gradient * (gamma * value.norm() / gradient.norm().clamp_min(1e-20)))
        yield
    finally:
        torch._foreach_copy_(values, kept)
