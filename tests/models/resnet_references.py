"""Three pre-activation ResNet-18s as functions of a state dict, sharing nothing with the package."""

import torch
from torch.nn import functional

USUAL = ("conv1", "bn", "linear", "bn1", "conv1", "bn2", "conv2", "shortcut.0")
DEEPMIND = ("conv_2d", "batchnorm", "logits", "batchnorm_0", "conv_2d_1", "batchnorm_1", "conv_2d_2", "shortcut")


def _blocks(layout):
    for stage in range(4):
        for index in range(2):
            name = f"layer_{stage}.{index}" if layout == "deepmind" else f"layer{stage + 1}.{index}"
            yield name, 64 * 2**stage, 2 if stage and not index else 1


def random_state(layout):
    stem, last_norm, head, norm_a, conv_a, norm_b, conv_b, shortcut = DEEPMIND if layout == "deepmind" else USUAL
    weights, norms = {stem: (64, 3, 3, 3), head: (10, 512)}, {} if layout == "wong" else {last_norm: 512}
    for block, width, stride in _blocks(layout):
        norms |= {f"{block}.{norm_a}": width // stride, f"{block}.{norm_b}": width}
        weights |= {f"{block}.{conv_a}": (width, width // stride, 3, 3), f"{block}.{conv_b}": (width, width, 3, 3)}
        if stride == 2:
            weights[f"{block}.{shortcut}"] = (width, width // 2, *((3, 3) if layout == "deepmind" else (1, 1)))
    state = {
        f"{name}.weight": torch.randn(size) / torch.Size(size[1:]).numel() ** 0.5 for name, size in weights.items()
    }
    offsets = {"weight": 0.5, "bias": -0.5, "running_mean": -0.5, "running_var": 0.5}
    state |= {f"{name}.{key}": torch.rand(size) + at for name, size in norms.items() for key, at in offsets.items()}
    return state | {f"{head}.bias": torch.randn(10)}


def forward(layout, state, x):
    stem, last_norm, head, norm_a, conv_a, norm_b, conv_b, shortcut = DEEPMIND if layout == "deepmind" else USUAL

    def activated(name, x):
        tensors = (state[f"{name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return (functional.silu if layout == "deepmind" else functional.relu)(functional.batch_norm(x, *tensors))

    def convolved(name, x, stride=1):
        weight = state[f"{name}.weight"]
        padding = (0, 1, 0, 1) if stride == 2 and layout == "deepmind" else (weight.shape[-1] // 2,) * 4
        return functional.conv2d(functional.pad(x, padding), weight, stride=stride)

    x = convolved(stem, x)
    for block, _, stride in _blocks(layout):
        entry = activated(f"{block}.{norm_a}", x)
        if stride == 2:
            x = convolved(f"{block}.{shortcut}", entry if layout == "rice" else x, stride)
        middle = activated(f"{block}.{norm_b}", convolved(f"{block}.{conv_a}", entry, stride))
        x = x + convolved(f"{block}.{conv_b}", middle)
    pooled = (x if layout == "wong" else activated(last_norm, x)).mean((2, 3))
    return functional.linear(pooled, state[f"{head}.weight"], state[f"{head}.bias"])
