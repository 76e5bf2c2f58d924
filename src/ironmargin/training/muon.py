"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed towards one."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ironmargin.errors import InputError
from ironmargin.runtime.devices import has_bfloat16

# The odd quintic a·s + b·s³ + c·s⁵ of the paper, which is steep at zero and stays near one.
QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
SMALL_SIDE = 128  # up to this, an accelerator takes longer to launch a product than to compute it


def orthogonalise(matrix: Tensor, allow_bfloat16: bool = True) -> Tensor:
    """About U·Vᵀ for `matrix` = U·S·Vᵀ, by Newton–Schulz iteration; bfloat16 where allowed and the device has it.

    A stack of matrices, [count, rows, columns], gives each one's.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT, allow_bfloat16).mT
    a, b, c = QUINTIC
    x = matrix / torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if allow_bfloat16 and has_bfloat16(x.device) else x
    if x.is_cpu and x.ndim == 2 and x.itemsize >= 4 and x.shape[1] > 2 * len(x):
        return _through_gram(x)
    multiply_add = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = multiply_add(x, multiply_add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram(x: Tensor) -> Tensor:
    """The same iteration on the small matrix x·xᵀ, with two products of x's size in place of eight.

    It squares the condition number, which bfloat16 could not bear.
    """
    a, b, c = QUINTIC
    gram = x @ x.T
    factors: list[Tensor] = []  # the latest first
    for _ in range(ITERATIONS):
        if factors:
            gram = factors[0] @ gram @ factors[0]
        factors.insert(0, torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factors[0].diagonal().add_(a)
    return reduce(torch.mm, factors) @ x


def orthogonalise_together(matrices: list[Tensor], allow_bfloat16: bool) -> list[Tensor]:
    """Each matrix's `orthogonalise`, in few launches. Rows and columns of zeros change nothing, so they fill a stack.

    Matrices share a stack if their short sides are within a factor of two, or are small anyway.
    """
    stacks: dict[int, list[int]] = {}
    for index, matrix in enumerate(matrices):
        stacks.setdefault(max(1 << (min(matrix.shape) - 1).bit_length(), SMALL_SIDE), []).append(index)
    results = list(matrices)
    for indices in stacks.values():
        rows, columns = (max(side(matrices[index].shape) for index in indices) for side in (min, max))
        stack = matrices[0].new_zeros(len(indices), rows, columns)
        for slot, index in zip(stack, indices, strict=True):
            _corner(slot, matrices[index]).copy_(matrices[index])
        for slot, index in zip(orthogonalise(stack, allow_bfloat16), indices, strict=True):
            results[index] = _corner(slot, matrices[index])
    return results


def _corner(slot: Tensor, matrix: Tensor) -> Tensor:
    """Where the matrix lies in a slot that is no taller than it is wide."""
    rows, columns = matrix.shape
    return (slot.T if rows > columns else slot)[:rows, :columns]


class Muon(torch.optim.Optimizer):
    """For hidden matrices and convolutions, each seen as [outputs, everything else]. torch's own refuses convolutions.

    With gradient g: m ← momentum·m + g, then
    w ← (1 − lr·weight_decay)·w − lr·√max(1, rows/columns)·orthogonalise(g + momentum·m).
    """

    found_inf: Tensor | None = None  # as in torch's fused optimisers, 1 skips the step. Its gradients must be zero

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
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group)
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        velocities, gradients = [self.state[w]["momentum_buffer"] for w in weights], [w.grad for w in weights]
        momentum, kept = group["momentum"], 1 - group["lr"] * group["weight_decay"]
        if self.found_inf is not None:
            taken = self.found_inf == 0
            momentum, kept = torch.where(taken, momentum, 1.0), torch.where(taken, kept, 1.0)
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, gradients)
        directions = torch._foreach_add(gradients, velocities, alpha=group["momentum"])
        if self.found_inf is not None:
            torch._foreach_mul_(directions, taken.float())
        # Channels go last, which copies nothing for channels-last weights and gives every layout the same rounding.
        matrices = [direction.movedim(1, -1).reshape(len(direction), -1).contiguous() for direction in directions]
        if weights[0].is_cpu:
            updates = [orthogonalise(matrix, group["allow_bfloat16"]) for matrix in matrices]
        else:
            updates = orthogonalise_together(matrices, group["allow_bfloat16"])
        torch._foreach_mul_(weights, kept)
        for weight, update in zip(weights, updates, strict=True):
            rate, laid_out = group["lr"] * max(1, update.shape[0] / update.shape[1]) ** 0.5, weight.movedim(1, -1)
            laid_out.sub_(update.reshape(laid_out.shape), alpha=rate)
