"""Checking what was assumed of a checkpoint's normalisation against the data, and against the checkpoint itself."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ironmargin.errors import InputError
from ironmargin.models.config import ModelConfig
from ironmargin.models.starting_weights import StartingWeights
from ironmargin.runtime.guards import attacking

# A few of each data set's classes, which no other well-known one has together.
_TELLING_CLASSES = {
    "CIFAR-10": {"automobile", "frog", "ship"},
    "CIFAR-100": {"aquarium_fish", "maple_tree", "wardrobe"},
}
# Leaving out a normalisation changes the variance 4 to 16 times; augmentation and attacks change it by far less.
_MOST_VARIANCE_RATIO = 2.5
_FEWEST_EXAMPLES = 16


def check_assumptions(
    model: nn.Module, start: StartingWeights, given: ModelConfig, name: str, classes: Sequence[str], x: Tensor
) -> list[str]:
    """Refuses a normalisation that belongs to other data. Gives warnings, from examples `x` of the data `name`."""
    if start.layout is None or start.normalisation or (given.mean is not None and given.std is not None):
        return []
    usual = start.usual
    if usual and usual.data in _TELLING_CLASSES:
        is_named = re.search(usual.data.replace("-", "[-_ ]?") + r"(?!\d)", Path(name).name, re.IGNORECASE)
        if not is_named and not _TELLING_CLASSES[usual.data] <= set(classes):
            mean, std = (",".join(map(str, values)) for values in (usual.mean, usual.std))
            raise InputError(
                f"{given.weights} does not hold its normalisation, and {name} does not seem to be {usual.data}. Give "
                f"--mean and --std: {usual.data}'s are --mean {mean} --std {std}, and none is --mean 0 --std 1."
            )
    ratio = _variance_ratio(model, x) if len(x) >= _FEWEST_EXAMPLES else 1
    if 1 / _MOST_VARIANCE_RATIO < ratio < _MOST_VARIANCE_RATIO:
        return []
    return [
        f"The first BatchNorm layer gets {ratio:.2g} times the variance that it got in training, so the assumed "
        "normalisation is probably not the checkpoint's. Give its own with --mean and --std."
    ]


def _variance_ratio(model: nn.Module, x: Tensor) -> float:
    """The median over channels of the variance that reaches the first BatchNorm, to the one that it has stored."""
    ratios: list[Tensor] = []

    def measure(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        ratios.append(inputs[0].var((0, 2, 3)) / layer.get_buffer("running_var"))
        raise StopIteration  # the rest of the network may be large

    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(measure) for layer in layers]
    try:
        with attacking(model) as forward, torch.no_grad():
            forward(x)
    except StopIteration:
        pass
    finally:
        for hook in hooks:
            hook.remove()
    return float(ratios[0].nanmedian())
