"""Convolutions. Transposing them on small windows is most of CROWN's work, so there are three ways to do it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ironmargin.bounds.coefficients import Coefficients, Window, flat, whole
from ironmargin.bounds.layers import Shape, Weighted

# Up to this many entries, a window's matrix beats PyTorch's convolutions, which spend microseconds on each image.
_LARGEST_MATRIX = 100_000
_FEW_CHANNELS = 8


def receptive_field(window: Window, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Window:
    """The inputs that a window of outputs reads. It reaches into the padding."""
    return tuple(
        slice(side.start * step - pad, (side.stop - 1) * step - pad + gap * (size - 1) + 1)
        for side, size, step, pad, gap in zip(window, kernel, stride, padding, dilation, strict=True)
    )


def clipped(window: Window, sides: Shape) -> Window:
    """The part of a window inside the map, and at least one cell."""
    pairs = zip(window, sides, strict=True)
    return tuple(slice(min(max(part.start, 0), side - 1), max(min(part.stop, side), 1)) for part, side in pairs)


@dataclass(frozen=True, eq=False)
class Convolution(Weighted):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
        none = (0,) * len(self.stride)
        padding = none if transposed else self.padding
        return torch.convolution(x, weight, bias, self.stride, padding, self.dilation, transposed, none, self.groups)

    def reads(self, window: Window) -> Window:
        return clipped(self._field(window), self.input_shape[1:])

    def _field(self, window: Window) -> Window:
        window = window or whole(self.shape[1:])
        return receptive_field(window, self.weight.shape[2:], self.stride, self.padding, self.dilation)

    def transpose(self, a: Coefficients) -> Coefficients:
        window, seen = self.reads(a.window), self._field(a.window)
        sides = [side.stop - side.start for side in window]
        if math.prod(a.values.shape[2:]) * self.input_shape[0] * math.prod(sides) > _LARGEST_MATRIX:
            return self._convolved(a.values, seen).within(window)
        # Windows that meet the map's edges alike have the same matrix.
        key = tuple((s.stop - s.start, w.start - s.start, w.stop - s.start) for s, w in zip(seen, window, strict=True))
        if key not in self._matrices:
            channels, *outputs = a.values.shape[2:]
            units = torch.eye(channels * math.prod(outputs), dtype=a.values.dtype, device=a.values.device)
            units = units.view(1, -1, *outputs, channels).movedim(-1, 2)
            self._matrices[key] = flat(self._convolved(units, seen).within(window).values)[0]
        values = flat(a.values) @ self._matrices[key]
        return Coefficients(values.unflatten(2, (*sides, -1)).movedim(-1, 2), window)

    @cached_property
    def _matrices(self) -> dict[object, Tensor]:
        return {}

    def _convolved(self, values: Tensor, seen: Window) -> Coefficients:
        rows = flat(values).view(-1, *values.shape[3:], values.shape[2]).movedim(-1, 1)
        plain = self.groups == 1 and self.dilation == (1, 1)
        if plain and self.stride != (1, 1) and self.input_shape[0] <= _FEW_CHANNELS:
            rows = self._by_phases(rows)
        else:
            rows = self.apply(rows, self.weight, transposed=True)
        window = tuple(slice(side.start, side.start + size) for side, size in zip(seen, rows.shape[2:], strict=True))
        return Coefficients(rows.unflatten(0, values.shape[:2]), window)

    def _by_phases(self, rows: Tensor) -> Tensor:
        """The transpose as an ordinary convolution, with a channel for each place within a stride."""
        (down, across), (height, width) = self.stride, self._phase_weight.shape[2:]
        phases = functional.conv2d(rows, self._phase_weight, padding=(height - 1, width - 1)).permute(0, 2, 3, 1)
        count, height, width, _ = phases.shape
        interleaved = phases.reshape(count, height, width, down, -1).transpose(2, 3)
        return interleaved.reshape(count, height * down, width * across, -1).movedim(-1, 1)

    @cached_property
    def _phase_weight(self) -> Tensor:
        (down, across), (outputs, inputs, height, width) = self.stride, self.weight.shape
        weight = functional.pad(self.weight, (0, -width % across, 0, -height % down))
        weight = weight.reshape(outputs, inputs, -(-height // down), down, -1, across).flip(2, 4)
        return weight.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).contiguous(memory_format=torch.channels_last)
