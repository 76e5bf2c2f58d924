"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed towards one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ironmargin.errors import InputError
from ironmargin.runtime.devices import has_bfloat16

# The odd quintic a·s + b·s³ + c·s⁵ of the paper, which is steep at zero and stays near one.
QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4


def orthogonalise(matrix: Tensor, allow_bfloat16: bool = True) -> Tensor:
    """About U·Vᵀ for `matrix` = U·S·Vᵀ, by Newton–Schulz iteration; bfloat16 where allowed and the device has it."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, allow_bfloat16).T
    a, b, c = QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-12)
    x = x.bfloat16() if allow_bfloat16 and has_bfloat16(x.device) else x
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """For hidden matrices and convolutions, each seen as [outputs, everything else]. torch's own refuses convolutions.

    With gradient g: m ← momentum·m + g, then
    w ← (1 − lr·weight_decay)·w − lr·√max(1, rows/columns)·orthogonalise(g + momentum·m).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.9,
        weight_decay: float = 0.05,
        allow_bfloat16: bool = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "allow_bfloat16": allow_bfloat16}
        super().__init__(params, defaults)
        if any(weight.ndim < 2 for group in self.param_groups for weight in group["params"]):
            raise InputError("Muon updates only matrices and convolutions. Give biases and norms to another optimiser.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure is not None else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(gradient)
        # Channels go last, which copies nothing for channels-last weights and gives every layout the same rounding.
        direction = gradient.add(velocity, alpha=group["momentum"]).movedim(1, -1)
        matrix = direction.reshape(len(weight), -1).contiguous()
        update = orthogonalise(matrix, group["allow_bfloat16"]).reshape(direction.shape).movedim(-1, 1).to(weight.dtype)
        rate = group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)
