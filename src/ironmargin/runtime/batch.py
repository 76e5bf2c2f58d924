"""Examples that travel together: inputs, labels, and any further inputs of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The model is called as `model(x, *extras)`. Only x, [B, ...], is ever perturbed; y is [B]."""

    x: Tensor
    y: Tensor
    extras: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.x[rows], self.y[rows], tuple(each[rows] for each in self.extras))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.x, self.y, *self.extras

    def at(self, points: Tensor) -> "Batch":
        """The same examples, with other inputs in the place of x."""
        return Batch(points, self.y, self.extras)

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.x.to(device), self.y.to(device), tuple(each.to(device) for each in self.extras))

    def split(self, size: int) -> list["Batch"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    @staticmethod
    def joined(parts: Sequence["Batch"]) -> "Batch":
        x, y, *extras = (torch.cat(column) for column in zip(*(part.tensors for part in parts), strict=True))
        return Batch(x, y, tuple(extras))
