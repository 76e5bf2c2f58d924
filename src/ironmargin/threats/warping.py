"""Rotating and shifting images, and finding from two images how one was moved to give the other.

A pose is (degrees anticlockwise, pixels to the right, pixels down).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from ironmargin.threats.base import rows

THUMBNAIL = 16  # the side at which all poses are compared
# Tried in turn until a pose fits: the spacing of the poses in pixels of the thumbnail, and how many are refined.
ATTEMPTS = ((1.5, 1), (0.5, 4), (0.5, 64))
ITERATIONS = 12
ROUNDING = 1e-6  # of the brightest value, for each pixel of the image's side: float32 loses that in a coordinate
_VALUES_AT_ONCE = 1 << 21


def warp(x: Tensor, pose: Tensor, size: Sequence[int] | None = None) -> Tensor:
    """Images [B, C, H, W] in their poses [B, 3]. If x is a smaller copy, `size` is that which the shifts refer to."""
    height, width = size or x.shape[2:]
    dtype = torch.promote_types(x.dtype, torch.float32)
    degrees, right, down = pose.to(x.device, dtype)[:, :, None, None].unbind(1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()

    def centres(count: int, length: int) -> Tensor:
        return (torch.arange(count, device=x.device, dtype=dtype) - (count - 1) / 2) * (length / count)

    # No matrix product, as in affine_grid, which autocast would round to 8 bits.
    u, v = centres(x.shape[3], width) - right, centres(x.shape[2], height)[:, None] - down
    across, along = 2 / width, 2 / height
    grid = torch.stack([across * cos * u - across * sin * v, along * sin * u + along * cos * v], 3)
    return grid_sample(x.to(dtype), grid, align_corners=False).to(x.dtype)


def pose_grid(reach: Tensor, counts: Sequence[int]) -> Tensor:
    """Evenly spaced poses from −reach to reach, [P, 3]. An axis with no reach has one value."""
    axes = [
        torch.linspace(-most, most, count if most else 1, dtype=reach.dtype, device=reach.device)
        for most, count in zip(reach.tolist(), counts, strict=True)
    ]
    return torch.cartesian_prod(*axes)


def is_warp_of(x: Tensor, moved: Tensor, reach: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether some pose within ±reach turns each x into `moved`, once cut to [low, high]: [B] of bool.

    Yes is certain, since the pose is applied and every pixel compared. No means that none was found.
    """
    fits = rows(moved == x).all(1)
    precision = max(ROUNDING * max(*x.shape[2:], 32), 2 * torch.finfo(x.dtype).eps)
    reach, low, high = (each.cpu().double() for each in (reach, low, high))
    for row in (~fits & rows(moved.isfinite()).all(1)).nonzero()[:, 0].tolist():
        image, goal = (each[row : row + 1].detach().cpu().double() for each in (x, moved))
        fits[row] = _fits(image, goal, reach, low, high, precision * float(image.abs().max()))
    return fits


def _fits(image: Tensor, goal: Tensor, reach: Tensor, low: Tensor, high: Tensor, tolerance: float) -> bool:
    size = image.shape[2:]
    shrinks = [2**level for level in reversed(range(1, math.ceil(math.log2(max(size) / THUMBNAIL)) + 1))]
    pyramid = [(_shrunk(image, shrink), _shrunk(goal, shrink)) for shrink in shrinks]
    # The pose that moves the image's corner by one pixel, along each axis.
    pixel = reach.new_tensor([math.degrees(2 / math.hypot(*size)), 1, 1])

    thumbnail, wanted = (each.float() for each in (pyramid[0] if pyramid else (image, goal)))
    for spacing, count in ATTEMPTS:
        steps = (reach / (pixel * spacing * max(shrinks, default=1))).ceil().long()
        poses = pose_grid(reach, (2 * steps + 1).tolist())
        errors = [
            rows(warp(thumbnail.expand(len(part), -1, -1, -1), part, size) - wanted).square().sum(1)
            for part in poses.split(max(_VALUES_AT_ONCE // thumbnail.numel(), 1))
        ]
        starts = poses[torch.cat(errors).argsort()[:count]]
        for pose in starts.split(max(_VALUES_AT_ONCE // (4 * image.numel()), 1)):
            # Refining on the thumbnail could draw every start to one false optimum.
            for small, small_goal in pyramid if count == 1 else pyramid[1:]:
                pose = _refined(small, small_goal, pose, reach, pixel, size, iterations=3)
            for _ in range(ITERATIONS):
                made = warp(image.expand(len(pose), -1, -1, -1), pose).clamp(low, high)
                if (rows(made - goal).abs().amax(1) <= tolerance).any():
                    return True
                pose = _refined(image, goal, pose, reach, pixel, size, iterations=1, limits=(low, high))
    return False


def _shrunk(image: Tensor, shrink: int) -> Tensor:
    size = [math.ceil(side / shrink) for side in image.shape[2:]]
    return interpolate(image, size, mode="bilinear", antialias=True)


def _refined(
    image: Tensor,
    goal: Tensor,
    pose: Tensor,
    reach: Tensor,
    pixel: Tensor,
    size: Sequence[int],
    *,
    iterations: int,
    limits: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Gauss–Newton steps on the squared difference from `goal`, for each of the poses [P, 3], kept within ±reach."""
    nudge, longest = 1e-6, size[0] / image.shape[2]
    for _ in range(iterations):
        # Interpolation has kinks, so at the edge of the set the slope must be taken from the inside.
        inwards = torch.where(pose > 0, -pixel, pixel) * (reach > 0)
        tried = torch.cat([pose[:, None], pose[:, None] + nudge * inwards.diag_embed()], 1).flatten(0, 1)
        made = warp(image.expand(len(tried), -1, -1, -1), tried, size)
        made = (made if limits is None else made.clamp(*limits)).view(len(pose), 4, -1)
        slopes, missing = (made[:, 1:] - made[:, :1]) / nudge, goal.flatten() - made[:, 0]
        step = (torch.linalg.pinv(slopes @ slopes.mT, rtol=1e-10, hermitian=True) @ (slopes @ missing[:, :, None]))[
            ..., 0
        ]
        pose = (pose + inwards * step.clamp(-longest, longest)).clamp(-reach, reach)
    return pose
