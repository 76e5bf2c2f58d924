"""Wide residual networks (Zagoruyko and Komodakis, 2016), in the variant of Gowal et al. (2020)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ironmargin.models.resnet import Activation, PreActivationBlock, TrailingPadConv2d, average_pool, convolution


class WideResNet(nn.Module):
    """Three groups of (depth - 4) / 6 pre-activation blocks, of 16, 32 and 64 times `width` channels.

    `second` and `third` give those groups widths of their own.
    The TRADES authors' network has the same weights but pads its stride-2 convolutions on both sides
    (`symmetric_padding`), which shifts their outputs by a pixel: a checkpoint of one is wrong in the other.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        n_outputs: int,
        *,
        depth: int,
        width: int,
        activation: Activation,
        second: int | None = None,
        third: int | None = None,
        symmetric_padding: bool = False,
    ) -> None:
        super().__init__()
        channels = 16
        self.stem = convolution(input_shape[0], channels, 3)
        self.groups = nn.Sequential()
        for outputs, stride in ((16 * width, 1), (32 * (second or width), 2), (64 * (third or width), 2)):
            first = PreActivationBlock(channels, outputs, stride, activation)
            if stride == 2 and not symmetric_padding:
                first.conv1 = TrailingPadConv2d(channels, outputs)
            rest = (PreActivationBlock(outputs, outputs, 1, activation) for _ in range((depth - 4) // 6 - 1))
            self.groups.append(nn.Sequential(first, *rest))
            channels = outputs
        self.bn = nn.BatchNorm2d(channels)
        self.activation = activation()
        self.head = nn.Linear(channels, n_outputs)

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        features = self.activation(self.bn(self.groups(self.stem(x))))
        return self.head(average_pool(features))
