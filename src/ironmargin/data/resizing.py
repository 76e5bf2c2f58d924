"""Scaling and cropping an image as a pretrained model's own library does, to the pixel."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image


@dataclass(frozen=True)
class Resizing:
    """Scale the shorter side to `size`, or both sides if it is a height and a width. Then crop the centre.

    The two libraries differ in how they round the crop's corner, and transformers resamples with PyTorch's kernel.
    """

    size: int | tuple[int, int]
    interpolation: str = "bilinear"
    library: str = "torchvision"

    def __str__(self) -> str:
        scaled = f"the shorter side to {self.size}" if isinstance(self.size, int) else "to {}×{}".format(*self.size)
        return f"scale {scaled} ({self.interpolation}, antialiased), then crop the centre, as {self.library} does"

    def record(self) -> dict[str, Any]:
        return asdict(self) | {"size": self.size if isinstance(self.size, int) else list(self.size)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Resizing":
        size = record["size"]
        return cls(size if isinstance(size, int) else tuple(size), record["interpolation"], record["library"])

    def covers(self, height: int, width: int) -> bool:
        """Whether every scaled image has room for a crop of this size."""
        rows, columns = (self.size, self.size) if isinstance(self.size, int) else self.size
        return rows >= height and columns >= width

    def __call__(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if isinstance(self.size, int):
            rows, columns = (int(self.size * side / min(image.size)) for side in (image.height, image.width))
        else:
            rows, columns = self.size
        if self.library == "transformers":
            image = self._with_torch(image, rows, columns)
            top, left = (rows - height) // 2, (columns - width) // 2
        else:
            image = image.resize((columns, rows), Image.Resampling[self.interpolation.upper()])
            top, left = round((rows - height) / 2), round((columns - width) / 2)
        return image.crop((left, top, left + width, top + height))

    def _with_torch(self, image: Image.Image, rows: int, columns: int) -> Image.Image:
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode("nearest-exact" if self.interpolation == "nearest" else self.interpolation)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        scaled = functional.resize(pixels, [rows, columns], mode, antialias=True)
        return Image.fromarray(scaled.permute(1, 2, 0).squeeze(2).numpy())
