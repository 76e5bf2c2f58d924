"""Image augmentation for a whole batch at once, with a separate draw for each example."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor
from torch.nn import functional

from ironmargin.errors import InputError, unknown_name
from ironmargin.runtime.devices import send

SMALLEST_AREA = 0.35
WIDEST_ASPECT = 4 / 3


def crop(x: Tensor, generator: Generator) -> Tensor:
    """Pad each side with zeros by an eighth of its length, and cut out a random window of the original size."""
    return _window(x, x.shape[2] // 8, x.shape[3] // 8, "constant", generator)


def shift(x: Tensor, generator: Generator) -> Tensor:
    """A gentler `crop`: move by up to a sixteenth of each side, and repeat the edge's pixels into the gap."""
    return _window(x, x.shape[2] // 16, x.shape[3] // 16, "replicate", generator)


def _window(x: Tensor, top: int, left: int, padding: str, generator: Generator) -> Tensor:
    count, _, height, width = x.shape
    corners = [torch.randint(2 * side + 1, (count,), generator=generator) for side in (top, left)]
    examples, rows, columns = send(torch.stack([torch.arange(count), *corners]), x.device)
    windows = functional.pad(x, (left, left, top, top), padding).unfold(2, height, 1).unfold(3, width, 1)
    return windows[examples, :, rows, columns]


def flip(x: Tensor, generator: Generator) -> Tensor:
    """Mirror left and right with probability one half."""
    mirrored = send(torch.rand(len(x), 1, 1, 1, generator=generator) < 0.5, x.device)
    return torch.where(mirrored, x.flip(3), x)


def resized_crop(x: Tensor, generator: Generator) -> Tensor:
    """Stretch a random window, of 35% to all of the area and up to 4/3 out of proportion, to the original size."""
    draws = torch.rand(len(x), 4, generator=generator)
    area = SMALLEST_AREA + (1 - SMALLEST_AREA) * draws[:, 0]
    aspect = torch.exp((2 * draws[:, 1] - 1) * math.log(WIDEST_ASPECT))
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)
    centre = (2 * draws[:, 2:] - 1) * (1 - extent)
    transform = send(torch.cat([torch.diag_embed(extent), centre[:, :, None]], dim=2), x.device)
    with torch.autocast(x.device.type, enabled=False):
        grid = functional.affine_grid(transform, list(x.shape), align_corners=False)
        # Stopping at the outermost pixels' centres is padding_mode="border", which MPS lacks in older PyTorch.
        edge = send(1 - 1 / torch.tensor([x.shape[3], x.shape[2]]), x.device)
        stretched = functional.grid_sample(x, grid.clamp(-edge, edge), align_corners=False)
    # Interpolation weights sum to one only up to rounding, which would carry a white pixel out of bounds.
    return stretched.clamp(x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True))


AUGMENTATIONS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "crop": crop,
    "shift": shift,
    "flip": flip,
    "resized-crop": resized_crop,
}


def augment(x: Tensor, names: Sequence[str], generator: Generator) -> Tensor:
    """Apply the named augmentations, in order, to float32 images [B, C, H, W] on any device.

    `generator` is on the CPU, so every device sees the same draws.
    """
    for name in names:
        if name not in AUGMENTATIONS:
            raise unknown_name("augmentation", name, list(AUGMENTATIONS))
        if x.ndim != 4:
            raise InputError(
                f"The augmentation {name} needs images, but an example has shape {tuple(x.shape[1:])}. Turn it off."
            )
        x = AUGMENTATIONS[name](x, generator)
    return x
