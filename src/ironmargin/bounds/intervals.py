"""Interval bound propagation (Gowal et al. 2018). It is differentiable, so a network can be trained through it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ironmargin.bounds.coefficients import Coefficients, dot
from ironmargin.bounds.layers import Affine, Box, Dense, Gather, Layer, Rescale, Reshape, Weighted
from ironmargin.bounds.network import Network
from ironmargin.bounds.region import Region
from ironmargin.losses.scores import rivals


def margin_rows(y: Tensor, n_classes: int, dtype: torch.dtype) -> Tensor:
    """The n − 1 differences h_y − h_j as linear functions of the logits, [B, n − 1, n]."""
    others = rivals(torch.arange(n_classes, device=y.device).expand(len(y), -1), y)
    return (functional.one_hot(y, n_classes).unsqueeze(1) - functional.one_hot(others, n_classes)).to(dtype)


def boxes(
    network: Network,
    region: Region,
    tighten: Callable[[int, Box], Box] = lambda position, box: box,
    *,
    until: int | None = None,
) -> list[Box]:
    """An interval for every unit of every layer, or of those up to one. `tighten` may improve each in its turn."""
    found = [tighten(0, region.box)]
    # Until a layer mixes the features, the ball is still a ball: its centre, and its reach along each axis.
    balls = {} if region.p == math.inf or region.choices else {0: Box(region.x, region.eps * region.unit)}
    for position, layer in enumerate(network.layers[1 : None if until is None else until + 1], 1):
        box = layer.interval(*(found[source] for source in layer.inputs))
        if (ball := balls.get(layer.inputs[0])) is not None:
            if isinstance(layer, Weighted):
                centre, radius = layer.forward(ball.centre), _dual_norms(layer, ball.radius, region.q)
                box = Box.between(torch.maximum(box.lower, centre - radius), torch.minimum(box.upper, centre + radius))
            elif _keeps_features_apart(layer):
                balls[position] = layer.interval(ball)
        found.append(tighten(position, box))
    return found


def _keeps_features_apart(layer: Layer) -> bool:
    return isinstance(layer, Rescale | Reshape) or (isinstance(layer, Gather) and not layer.copies)


def _dual_norms(layer: Weighted, reach: Tensor, q: float) -> Tensor:
    """‖weights·reach‖_q for each output, or more. Beyond q = 2, the largest reach stands for all in a convolution."""
    if isinstance(layer, Dense):
        return torch.linalg.vector_norm(layer.weight * reach.unsqueeze(-2), q, dim=-1)
    if q <= 2:
        return (layer.apply(reach**q, layer.weight.abs() ** q) + torch.finfo(reach.dtype).tiny) ** (1 / q)
    norms = torch.linalg.vector_norm(layer.weight.flatten(1), q, dim=1)
    return reach.amax() * norms.view(-1, *[1] * (reach.ndim - 2))


def interval_bounds(network: Network, region: Region, rows: Tensor, found: list[Box] | None = None) -> Tensor:
    """Lower bounds, [B, k], on linear functions of the logits, [B, k, n]. They are exact for an affine network.

    The functions are folded into the last weighted layer first, which is tighter than bounding each logit.
    """
    found = found or boxes(network, region)
    is_affine = not network.nonlinear
    pending = {len(found) - 1: Coefficients(rows)}
    # Affine layers take centres to centres, except where a ball has tightened a box. So start from the centres anew.
    passed: list[int] = []
    bound, has_folded = rows.new_zeros(rows.shape[:2]), False
    values: dict[int, Tensor] = {}
    for position in range(len(found) - 1, -1, -1):
        if position not in pending:
            continue
        a, layer = pending.pop(position), network.layers[position]
        if isinstance(layer, Affine) and (is_affine or not has_folded):
            has_folded |= isinstance(layer, Weighted)
            passed.append(position)
            before = layer.transpose(a)
            for source in layer.inputs:
                pending[source] = before.plus(pending[source], layer.input_shape) if source in pending else before
        elif position == 0:
            values[0], bound = region.x, bound + region.minimum(a)
        else:
            values[position] = found[position].centre
            bound = bound - dot(a.dense(layer.shape).abs(), found[position].radius.unsqueeze(1))
    for position in reversed(passed):
        layer = network.layers[position]
        values[position] = layer.forward(*(values[source] for source in layer.inputs))
    return bound + dot(rows, values[len(found) - 1].unsqueeze(1))
