"""CutMix (Yun et al. 2019), with a separate window for each example."""

import torch
from torch import Tensor

from ironmargin.runtime.devices import send


def cutmix(x: Tensor, y: Tensor, probability: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Paste a window of the previous image into each image, and mix the labels by the areas.

    The window covers a uniform share of the area before it is cut to the image. x is [B, C, H, W], y holds class
    probabilities [B, n], and `generator` is on the CPU.
    """
    chosen, area, *centres = send(torch.rand(4, len(x), 1, generator=generator), x.device)
    reach = area.sqrt() / 2 * (chosen < probability)
    rows, columns = (
        ((torch.arange(side, device=x.device) + 0.5) / side - centre).abs() < reach
        for side, centre in zip(x.shape[2:], centres, strict=True)
    )
    window = rows[:, None, :, None] & columns[:, None, None, :]
    share = window.float().mean((2, 3))
    return torch.where(window, x.roll(1, 0), x), y.lerp(y.roll(1, 0), share)
