"""Residual networks (He et al., 2016), with the activation after each convolution or before it.

Layers have the names that CIFAR checkpoints customarily use, so those load without renaming.
"""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[], nn.Module]

BLOCKS_BY_DEPTH = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
PRE_ACTIVATION_DEPTHS = (18, 34)
LARGEST_SMALL_IMAGE = 64


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class TrailingPadConv2d(nn.Conv2d):
    """A 3×3 convolution of stride 2 that pads as TensorFlow's SAME does: an even side at its far end only."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, stride=2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        return super().forward(functional.pad(input, (width % 2, 1, height % 2, 1)))


def average_pool(x: Tensor) -> Tensor:
    """[B, C, H, W] to [B, C]. Unlike that of `x.mean((2, 3))`, its gradient is channels-last, which is faster."""
    return x.permute(0, 2, 3, 1).mean((1, 2))


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.shortcut = _shortcut(inputs, outputs, stride)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.bn1(self.conv1(x)))
        return self.activation(self.bn2(self.conv2(hidden)) + self.shortcut(x))


class BottleneckBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1, self.bn1 = convolution(inputs, narrow, 1), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = convolution(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = convolution(narrow, outputs, 1), nn.BatchNorm2d(outputs)
        self.shortcut = _shortcut(inputs, outputs, stride)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.bn1(self.conv1(x)))
        hidden = self.activation(self.bn2(self.conv2(hidden)))
        return self.activation(self.bn3(self.conv3(hidden)) + self.shortcut(x))


class PreActivationBlock(nn.Module):
    """Two rounds of BatchNorm, activation and convolution. A shortcut that changes shape reads the activated input."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), convolution(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), convolution(outputs, outputs, 3)
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = None if keeps_shape else nn.Sequential(convolution(inputs, outputs, 1, stride))
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.bn1(x))
        residual = self.conv2(self.activation(self.bn2(self.conv1(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


class RawShortcutBlock(PreActivationBlock):
    """As in Wong et al. (2020): every shortcut reads the input before its activation."""

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv2(self.activation(self.bn2(self.conv1(self.activation(self.bn1(x))))))
        return residual + (x if self.shortcut is None else self.shortcut(x))


class DeepMindBlock(RawShortcutBlock):
    """As in Rebuffi et al. (2021): a shortcut that changes shape is 3×3 too, and both pad as TensorFlow does."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__(inputs, outputs, stride, activation)
        if stride == 2:
            self.conv1 = TrailingPadConv2d(inputs, outputs)
            self.shortcut = nn.Sequential(TrailingPadConv2d(inputs, outputs))


class ResNet(nn.Module):
    """Four stages. Images over 64 pixels get ImageNet's stem, which shrinks them fourfold; smaller ones, CIFAR's."""

    def __init__(
        self,
        input_shape: Sequence[int],
        n_outputs: int,
        *,
        depth: int,
        activation: Activation,
        pre_activation: type[PreActivationBlock] | None = None,
    ) -> None:
        super().__init__()
        large = min(input_shape[1:]) > LARGEST_SMALL_IMAGE
        self.conv1 = convolution(input_shape[0], 64, 7, 2) if large else convolution(input_shape[0], 64, 3)
        self.bn1 = None if pre_activation else nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, 2, 1) if large else nn.Identity()
        self.activation = activation()

        block = pre_activation or (BottleneckBlock if depth >= 50 else BasicBlock)
        channels, stages = 64, []
        for index, count in enumerate(BLOCKS_BY_DEPTH[depth]):
            outputs = (256 if block is BottleneckBlock else 64) * 2**index
            first = block(channels, outputs, 2 if index else 1, activation)
            stages.append(nn.Sequential(first, *(block(outputs, outputs, 1, activation) for _ in range(count - 1))))
            channels = outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.bn = nn.BatchNorm2d(channels) if pre_activation not in (None, RawShortcutBlock) else None
        self.linear = nn.Linear(channels, n_outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        if self.bn1 is not None:
            x = self.activation(self.bn1(x))
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.pool(x)))))
        if self.bn is not None:
            x = self.activation(self.bn(x))
        return self.linear(average_pool(x))
