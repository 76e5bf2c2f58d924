"""Linear functions of a layer's units, which is what CROWN passes backwards."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

# A range for each spatial dimension of a feature map. The empty window is the whole layer, whatever its shape.
Window = tuple[slice, ...]


def crop(values: Tensor, window: Window) -> Tensor:
    return values[(slice(None),) * (values.ndim - len(window)) + window]


def whole(sides: Sequence[int]) -> Window:
    return tuple(slice(0, side) for side in sides)


def union(first: Window, second: Window) -> Window:
    """The smallest window that holds both. Like any window's union with the whole layer, it may be empty."""
    return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=False))


def flat(values: Tensor) -> Tensor:
    """[G, k, C, ...] as [G, k, D]. Channels go last, where convolutions leave them, so that no memory moves."""
    return values.movedim(2, -1).flatten(2) if values.ndim > 2 else values.unsqueeze(2)


def dot(values: Tensor, others: Tensor) -> Tensor:
    """Each function in [G, k, ...] at its point in [G, 1 or k, ...]: [G, k]."""
    if others.shape[1] == 1:
        return (flat(others) @ flat(values).mT).squeeze(1)
    return flat(values * others).sum(2)


@dataclass(frozen=True)
class Coefficients:
    """k linear functions for each of G examples, [G, k, ...]. They are zero outside the window, and not stored there.

    A unit of a convolutional network sees a small part of the layers before it, and windows keep the work to that part.
    """

    values: Tensor
    window: Window = ()

    def like(self, values: Tensor, examples: Tensor | slice = slice(None)) -> Tensor:
        """The part of [B, 1 or k, ...] that lines up with these functions, with its channels last in memory too."""
        part = crop(values, self.window)
        return part.movedim(2, -1)[examples].contiguous().movedim(-1, 2) if part.ndim > 2 else part[examples]

    def within(self, window: Window) -> "Coefficients":
        """The same functions on another window, which may cut them off."""
        if window == self.window:
            return self
        pairs = list(zip(self.window, window, strict=True))
        shared = [slice(max(a.start, b.start), max(a.start, b.start, min(a.stop, b.stop))) for a, b in pairs]
        kept = crop(self.values, _relative(shared, self.window))
        sides = tuple(side.stop - side.start for side in window)
        if kept.shape[3:] == sides:
            return Coefficients(kept, window)
        values = kept.new_zeros(*kept.shape[:2], *sides, kept.shape[2]).movedim(-1, 2)
        crop(values, _relative(shared, window)).copy_(kept)
        return Coefficients(values, window)

    def dense(self, shape: Sequence[int]) -> Tensor:
        """[G, k, *shape], for a layer of that shape."""
        return self.within(whole(shape[1:])).values if self.window else self.values

    def plus(self, other: "Coefficients", shape: Sequence[int]) -> "Coefficients":
        if not (self.window and other.window):
            return Coefficients(self.dense(shape) + other.dense(shape))
        window = union(self.window, other.window)
        return Coefficients(self.within(window).values + other.within(window).values, window)


def _relative(window: Sequence[slice], frame: Window) -> Window:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, frame, strict=True))
