"""Sharing a feature map's units out into tiles, whose bounds are found together, and counting what that costs."""

import itertools
import math
from dataclasses import dataclass

from ironmargin.bounds.coefficients import Window, union
from ironmargin.bounds.layers import Weighted
from ironmargin.bounds.network import Network

# Rough costs on a CPU, in multiply-adds: calling a layer at all, and handling one coefficient.
_CALL, _COEFFICIENT = 1_500_000, 16


@dataclass(frozen=True)
class Footprint:
    """What one linear function needs on its way back to the input."""

    layers: int
    work: int  # multiply-adds
    widest: int  # coefficients


def footprint(network: Network, position: int, window: Window = ()) -> Footprint:
    windows, layers, work, widest = {position: window}, 0, 0, 1
    for current in range(position, -1, -1):
        if current not in windows:
            continue
        layer, window = network.layers[current], windows.pop(current)
        size = layer.shape[0] * math.prod(s.stop - s.start for s in window) if window else math.prod(layer.shape)
        work += size * (_COEFFICIENT + (layer.weight[0].numel() if isinstance(layer, Weighted) else 0))
        layers, widest = layers + 1, max(widest, size)
        seen = layer.reads(window)
        for source in layer.inputs:
            windows[source] = union(windows.get(source, seen), seen)
    return Footprint(layers, work, widest)


def tiling(network: Network, position: int, functions: int) -> tuple[list[Window], Footprint]:
    """The tiles that bound so many functions of a layer soonest. Small tiles see less, and large ones call less."""
    sides = network.layers[position].shape[1:]
    options = [(1, 0, footprint(network, position))]
    for size in (2**power for power in range(max(sides, default=1).bit_length()) if 2**power < max(sides, default=1)):
        middle = tuple(slice(max(0, (side - size) // 2), min(side, (side + size) // 2)) for side in sides)
        options.append((math.prod(-(-side // size) for side in sides), size, footprint(network, position, middle)))
    _, size, best = min(options, key=lambda option: option[0] * option[2].layers * _CALL + functions * option[2].work)
    if size == 0:
        return [()], best
    cuts = [[slice(start, min(side, start + size)) for start in range(0, side, size)] for side in sides]
    return list(itertools.product(*cuts)), best
