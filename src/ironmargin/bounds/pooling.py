"""Max pooling."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ironmargin.bounds.coefficients import Coefficients, Window, dot, whole
from ironmargin.bounds.convolution import clipped, receptive_field
from ironmargin.bounds.layers import Box, Layer, Shape


@dataclass(frozen=True, eq=False)
class MaxPool(Layer):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def forward(self, *x: Tensor) -> Tensor:
        return functional.max_pool2d(x[0], self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def interval(self, *boxes: Box) -> Box:
        return Box.between(self.forward(boxes[0].lower), self.forward(boxes[0].upper))

    def reads(self, window: Window) -> Window:
        seen = receptive_field(window or whole(self.shape[1:]), self.kernel, self.stride, self.padding, self.dilation)
        return clipped(seen, self.input_shape[1:])

    def lines(self, z: Tensor, lower: Tensor, upper: Tensor) -> "PoolLines":
        """Below the maximum lies any one input. Above it lies max(the input that can go highest, the others' bound)."""
        places, inside = self._places(z.device)
        z, lower, upper = (values.flatten(-2)[..., places] for values in (z, lower, upper))
        output = z.masked_fill(~inside, -torch.inf).amax(-1)
        likeliest = (lower + upper).masked_fill(~inside, -torch.inf).argmax(-1, keepdim=True)
        upper = upper.masked_fill(~inside, -torch.inf)
        highest = upper.argmax(-1, keepdim=True)

        def at(values: Tensor, choice: Tensor) -> Tensor:
            return values.expand(z.shape).gather(-1, choice).squeeze(-1)

        low, high = at(lower, highest), at(upper, highest)
        floor = torch.maximum(upper.scatter(-1, highest, -torch.inf).amax(-1), low)
        slope = torch.where(floor > low, (high - floor) / (high - low), 1)
        upper_offset = floor + slope * (at(z, highest) - low) - output
        return PoolLines(
            self, at(places, likeliest), at(z, likeliest) - output, at(places, highest), slope, upper_offset
        )

    def _places(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where in the flattened map each output reads, [H, W, inputs], and whether that is inside the map."""
        rows, columns = (
            torch.arange(side, device=device).unsqueeze(1) * step - pad + torch.arange(size, device=device) * gap
            for side, size, step, pad, gap in zip(
                self.shape[1:], self.kernel, self.stride, self.padding, self.dilation, strict=True
            )
        )
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        height, width = self.input_shape[1:]
        inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).flatten(2)
        return (rows * width + columns).flatten(2) * inside, inside


@dataclass(frozen=True)
class PoolLines:
    """As `Lines`, where each line follows the one input at its place. The lower slope is 1."""

    pool: MaxPool
    lower_place: Tensor
    lower_offset: Tensor
    upper_place: Tensor
    upper_slope: Tensor
    upper_offset: Tensor

    def backward(self, a: Coefficients, examples: Tensor | slice) -> tuple[Coefficients, Tensor]:
        pool = self.pool
        rows, columns = window = pool.reads(a.window)
        height, width = rows.stop - rows.start, columns.stop - columns.start
        part = partial(a.like, examples=examples)
        positive, negative = a.values.clamp_min(0), a.values.clamp_max(0)
        constant = dot(positive, part(self.lower_offset)) + dot(negative, part(self.upper_offset))
        values = positive.new_zeros(*positive.shape[:3], height * width)
        for places, shares in ((self.lower_place, positive), (self.upper_place, negative * part(self.upper_slope))):
            row, column = part(places) // pool.input_shape[2], part(places) % pool.input_shape[2]
            local = (row - rows.start) * width + column - columns.start
            values = values.scatter_add(3, local.expand(shares.shape).flatten(3), shares.flatten(3))
        return Coefficients(values.unflatten(3, (height, width)), window), constant
