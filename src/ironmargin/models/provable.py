"""Networks for certified training: shallow and wide, since bounds loosen with each layer, and with ReLU."""

import math
from collections.abc import Sequence

from torch import nn

from ironmargin.models.cnn import FINAL_SIDE, TINY_SIDE, FlattenChannelsLast


def provable(input_shape: Sequence[int], n_classes: int, *, width: int = 1) -> nn.Module:
    """Maps [B, *input_shape] to [B, n_classes]: by convolutions for images, and otherwise by dense layers."""
    return (_convolutional if len(input_shape) == 3 else _dense)(input_shape, n_classes, width)


def _dense(input_shape: Sequence[int], n_classes: int, width: int) -> nn.Module:
    """Two hidden layers of 256·width units. Like `mlp` it has no BatchNorm, since tables have small batches."""
    hidden = 256 * width
    first, second = nn.Linear(math.prod(input_shape), hidden), nn.Linear(hidden, hidden)
    return _initialised(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(hidden, n_classes))


def _convolutional(input_shape: Sequence[int], n_classes: int, width: int) -> nn.Module:
    """Convolutions of stride 2 down to a map of at most 4×4, and one hidden layer, each with BatchNorm."""
    channels, *sides = input_shape
    layers: list[nn.Module] = []
    # A tiny image gets one convolution, which has to do the work of several.
    first, kernel = (64, 4) if 1 < min(sides) <= max(sides) <= TINY_SIDE else (32, 3)
    while not layers or max(sides) > FINAL_SIDE:
        outputs = min(2 * channels, 128 * width) if layers else first * width
        layers += [nn.Conv2d(channels, outputs, kernel, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        channels, sides = outputs, [(side + 2 - kernel) // 2 + 1 for side in sides]
    hidden = 256 * width
    layers += [FlattenChannelsLast(), nn.Linear(channels * math.prod(sides), hidden, bias=False)]
    return _initialised(*layers, nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, n_classes))


def _initialised(*layers: nn.Module) -> nn.Module:
    """Weights of deviation √(2π)/fan-in, with which intervals keep their width in each layer (Shi et al. 2021)."""
    for layer in layers[:-1]:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    return nn.Sequential(*layers)
