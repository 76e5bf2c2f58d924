"""Step rules that training's attack and the evaluation's attacks share."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Adam:
    """Adam's running moments (Kingma and Ba 2015) for a batch of attacks, with β = (0.9, 0.999)."""

    mean: Tensor
    square: Tensor
    epsilon: float
    count: int = 0

    @classmethod
    def like(cls, x: Tensor, *, epsilon: float) -> "Adam":
        return cls(torch.zeros_like(x), torch.zeros_like(x), epsilon)

    def direction(self, grad: Tensor) -> Tensor:
        """Take in a gradient, and give the step for a rate of 1."""
        self.count += 1
        self.mean.lerp_(grad, 0.1)
        self.square.mul_(0.999).addcmul_(grad, grad, value=0.001)
        spread = (self.square / (1 - 0.999**self.count)).sqrt_().add_(self.epsilon)
        return (self.mean / spread).div_(1 - 0.9**self.count)
