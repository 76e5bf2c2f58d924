"""Common corruptions of images, at five severities, in the manner of Hendrycks and Dietterich (2019).

The strengths are our own, so the figures cannot be compared with those on their data sets.
"""

import io
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from ironmargin.errors import InputError, check_choice
from ironmargin.runtime.borrow import seeded

SEVERITIES = (1, 2, 3, 4, 5)
SMALL, LARGE = 32, 224


class Corruption(NamedTuple):
    """`apply(image, strength)` takes one image [C, H, W]. It has five strengths for SMALL images and five for LARGE."""

    description: str
    apply: Callable[[Tensor, float], Tensor]
    small: tuple[float, ...]
    large: tuple[float, ...]

    def strength(self, severity: int, side: int) -> float:
        """Between the two sizes it is linear in the logarithm of the side. Beyond them it is the nearer one's."""
        share = min(max(math.log(side / SMALL) / math.log(LARGE / SMALL), 0), 1)
        return (1 - share) * self.small[severity - 1] + share * self.large[severity - 1]


def _noise(image: Tensor, sigma: float) -> Tensor:
    return transforms.gaussian_noise(image, sigma=sigma)


def _specks(image: Tensor, share: float) -> Tensor:
    chance, shade = torch.rand(2, 1, *image.shape[1:])
    return torch.where(chance < share, shade.round(), image)


def _blur(image: Tensor, sigma: float) -> Tensor:
    sigma *= max(min(image.shape[1:]) / LARGE, 1)
    # The edges are padded by reflection, which cannot reach further than the image does.
    kernel = [2 * min(math.ceil(3 * sigma), side - 1) + 1 for side in (image.shape[2], image.shape[1])]
    return transforms.gaussian_blur(image, kernel, [sigma, sigma])


def _jpeg(image: Tensor, quality: float) -> Tensor:
    file = io.BytesIO()
    transforms.to_pil_image((255 * image).round().byte()).save(file, "JPEG", quality=round(quality))
    return transforms.pil_to_tensor(Image.open(file)) / 255


def _pixelation(image: Tensor, share: float) -> Tensor:
    share /= max(min(image.shape[1:]) / LARGE, 1)
    height, width = image.shape[1:]
    blocks, box = (max(round(share * width), 1), max(round(share * height), 1)), Image.Resampling.BOX
    # Without the nudge, a pixel on the edge of two blocks would be averaged into one and painted from the other.
    nudged = (0, 0, width - 0.01, height - 0.01)
    coarse = (Image.fromarray(plane.numpy()).resize(blocks, box, nudged) for plane in image)
    planes = (plane.resize((width, height), box, (1e-3, 1e-3, *blocks)) for plane in coarse)
    return torch.cat([transforms.pil_to_tensor(plane) for plane in planes])


_BRIGHTER, _DARKER, _FLATTER = (1.2, 1.45, 1.75, 2.1, 2.5), (0.8, 0.6, 0.45, 0.3, 0.2), (0.75, 0.55, 0.4, 0.28, 0.18)

CORRUPTIONS = {
    "noise": Corruption(
        "grain, as from a camera in poor light", _noise, (0.02, 0.04, 0.06, 0.09, 0.13), (0.05, 0.09, 0.14, 0.2, 0.3)
    ),
    "specks": Corruption(
        "black and white dots, as from dead pixels",
        _specks,
        (0.01, 0.02, 0.04, 0.06, 0.1),
        (0.02, 0.05, 0.09, 0.15, 0.25),
    ),
    "blur": Corruption(
        "softness, as from a lens out of focus", _blur, (0.45, 0.6, 0.8, 1.05, 1.4), (1, 1.8, 2.8, 4, 6)
    ),
    "brightness": Corruption("too much light", transforms.adjust_brightness, _BRIGHTER, _BRIGHTER),
    "darkness": Corruption("too little light", transforms.adjust_brightness, _DARKER, _DARKER),
    "contrast": Corruption("a washed-out picture, as in haze", transforms.adjust_contrast, _FLATTER, _FLATTER),
    "jpeg": Corruption("the blocks of JPEG compression", _jpeg, (80, 60, 40, 25, 15), (40, 22, 14, 9, 5)),
    "pixelation": Corruption(
        "a lower resolution", _pixelation, (0.875, 0.75, 0.625, 0.5, 0.375), (0.5, 0.35, 0.25, 0.18, 0.125)
    ),
}


def corrupt(
    x: Tensor, corruption: str, severity: int, *, seed: int = 0, indices: Sequence[int] | None = None
) -> Tensor:
    """Images as a poor camera or connection would give them. No model is involved, so this is not an attack.

    Args:
        x: Grey or colour images in [0, 1], of shape [B, 1, H, W] or [B, 3, H, W].
        corruption: "noise", "specks", "blur", "brightness", "darkness", "contrast", "jpeg" or "pixelation".
        severity: From 1, which is slight, to 5.
        seed: The source of all randomness.
        indices: Each image's place in its data set, by default 0, 1, 2 and so on. An image's noise depends on the
            seed and its index alone, and not on its batch or device.

    Returns:
        New images in [0, 1], of x's shape and type and on its device.

    Example:
        >>> images = torch.rand(4, 3, 32, 32)
        >>> torch.equal(im.corrupt(images, "noise", 3)[2:], im.corrupt(images[2:], "noise", 3, indices=[2, 3]))
        True
    """
    check_corruption(corruption, severity)
    check_images(x)
    indices = range(len(x)) if indices is None else indices
    if len(indices) != len(x) or min([seed, *indices]) < 0:
        raise InputError(f"Give a seed, and one index for each of the {len(x)} images, as whole numbers from 0.")
    kind, images = CORRUPTIONS[corruption], x.detach().to("cpu", torch.float32, copy=True).clamp_(0, 1)
    strength = kind.strength(severity, min(x.shape[2:]))
    for image, index in zip(images, indices, strict=True):
        with seeded(image.device, seed, int(index)):
            image.copy_(kind.apply(image, strength))
    return images.clamp_(0, 1).to(x)


def check_corruption(corruption: str, severity: int) -> None:
    check_choice("corruption", corruption, CORRUPTIONS)
    if not isinstance(severity, Integral) or severity not in SEVERITIES:
        raise InputError(f"A severity is a whole number from 1 to 5, not {severity!r}.")


def check_images(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim != 4 or x.shape[1] not in (1, 3):
        seen = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"Corruptions need floating-point images [batch, 1 or 3 channels, height, width], not {seen}.")
    if not bool(((x >= -1e-6) & (x <= 1 + 1e-6)).all()):
        raise InputError(
            f"Corruptions need images in [0, 1], and these range from {x.min():.4g} to {x.max():.4g}. Divide 0..255 "
            "by 255, and move any normalisation into the model with im.Normalized(model, mean, std)."
        )
