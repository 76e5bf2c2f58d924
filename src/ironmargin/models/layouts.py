"""The key names under which other projects save residual networks, and what their code does that keys do not tell."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ironmargin.models.checkpoints import Weights
from ironmargin.models.matching import without_common_prefix


class Normalisation(NamedTuple):
    mean: list[float]
    std: list[float]
    data: str = ""  # the data set that it belongs to


CIFAR10 = Normalisation([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616], "CIFAR-10")
CIFAR100 = Normalisation([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762], "CIFAR-100")
IMAGENET = Normalisation([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "ImageNet")

# RobustBench's code normalises these CIFAR-10 models' inputs, though their files need not say so.
BY_FILE_NAME = {
    "Chen2020Efficient": CIFAR10,
    "Engstrom2019Robustness": Normalisation(CIFAR10.mean, [0.2023, 0.1994, 0.2010]),
    "Hendrycks2019Using": Normalisation([0.5], [0.5]),
    "Rice2020Overfitting": CIFAR10,
    "Wong2020Fast": CIFAR10,
}
# It standardises each image by its own mean and deviation.
NEEDS_OWN_CODE = ("Ding2020MMA",)


@dataclass(frozen=True)
class Layout:
    title: str
    family: str
    size: Callable[["Layout", Weights], str]  # the rest of the spec, such as "28-10"
    marks: tuple[str, ...]  # our names for keys that only such a network has together; the stem and the head come first
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns in our keys, and what they are in theirs
    lacks: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # prefixes of keys that their forward pass never reads
    normalisation: Mapping[int, Normalisation] = field(default_factory=dict)  # in colour, by the number of classes
    assumes: str | None = None

    def their_key(self, key: str) -> str:
        for ours, theirs in self.renames.items():
            key = re.sub(ours, theirs, key)
        return key

    def fits(self, keys: Collection[str]) -> bool:
        has = [self.their_key(f"{layer}.weight") in keys for layer in (*self.marks, *self.lacks)]
        return all(has[: len(self.marks)]) and not any(has[len(self.marks) :])

    def spec(self, weights: Weights) -> str:
        return f"{self.family}-{self.size(self, weights)}"

    def blocks(self, weights: Weights, stage: str) -> int:
        return next(index for index in count() if self.their_key(f"{stage}.{index}.conv1.weight") not in weights)

    def outputs(self, weights: Weights) -> int:
        return len(weights[self.their_key(f"{self.marks[1]}.weight")])

    def usual_normalisation(self, weights: Weights) -> Normalisation | None:
        in_colour = weights[self.their_key(f"{self.marks[0]}.weight")].shape[1] == 3
        return self.normalisation.get(self.outputs(weights)) if in_colour else None


def _depth_and_widths(layout: Layout, weights: Weights) -> str:
    channels = [len(weights.get(layout.their_key(f"groups.{group}.0.conv1.weight"), ())) for group in range(3)]
    widths = [number // (16 * 2**group) for group, number in enumerate(channels)]
    return "-".join(map(str, [6 * layout.blocks(weights, "groups.0") + 4, *widths[: 3 if len(set(widths)) > 1 else 1]]))


def _depth(layout: Layout, weights: Weights) -> str:
    blocks = tuple(layout.blocks(weights, f"layer{stage}") for stage in (1, 2, 3, 4))
    return str(sum(blocks) * (3 if layout.their_key("layer1.0.conv3.weight") in weights else 2) + 2)


_WIDE = ("stem", "head", "groups.0.0.conv1", "groups.2.0.shortcut.0")
_RESNET = ("conv1", "linear", "layer1.0.conv1", "layer4.0.shortcut.0")
_DEEPMIND_NAMES = {
    r"\.bn1\.": ".batchnorm_0.",
    r"\.bn2\.": ".batchnorm_1.",
    r"shortcut\.0": "shortcut",
    r"^bn\.": "batchnorm.",
}
_TRADES_NAMES = {r"shortcut\.0": "convShortcut", r"^bn\.": "bn1.", "^head": "fc"}

DEEPMIND = Layout(
    "RobustBench's DeepMind WRN",
    "wrn",
    _depth_and_widths,
    _WIDE,
    _DEEPMIND_NAMES
    | {
        r"^groups\.(\d)": r"layer.\1.block",
        "conv1": "conv_0",
        "conv2": "conv_1",
        "^stem": "init_conv",
        "^head": "logits",
    },
    normalisation={10: CIFAR10, 100: CIFAR100},
)

LAYOUTS = (
    DEEPMIND,
    Layout(
        "the TRADES WRN",
        "trades-wrn",
        _depth_and_widths,
        _WIDE,
        _TRADES_NAMES | {rf"^groups\.{group}": f"block{group + 1}.layer" for group in range(3)} | {"^stem": "conv1"},
        unused=("sub_block1.",),
    ),
    Layout(
        "RobustBench's RobustWideResNet",
        "trades-wrn",
        _depth_and_widths,
        _WIDE,
        _TRADES_NAMES | {r"^groups\.(\d)": r"blocks.\1.layer", "^stem": "stem_conv"},
    ),
    Layout(
        "RobustBench's DMPreActResNet",
        "dm-preact-resnet",
        _depth,
        _RESNET,
        _DEEPMIND_NAMES
        | {f"^layer{stage + 1}": f"layer_{stage}" for stage in range(4)}
        | {r"\.conv(\d)": r".conv_2d_\1", "^conv1": "conv_2d", "^linear": "logits"},
        normalisation={10: CIFAR10, 100: CIFAR100},
    ),
    Layout("the CIFAR ResNet", "resnet", _depth, (*_RESNET, "bn1", "layer4.0.shortcut.1")),
    Layout(
        "torchvision's ResNet",
        "resnet",
        _depth,
        (*_RESNET, "bn1", "layer4.0.shortcut.1"),
        {"shortcut": "downsample", "^linear": "fc"},
        normalisation={1000: IMAGENET},
    ),
    Layout(
        "the pre-activation ResNet",
        "preact-resnet",
        _depth,
        (*_RESNET, "bn"),
        lacks=("bn1",),
        assumes="shortcuts that read the activated input",
    ),
    Layout(
        "Wong et al.'s pre-activation ResNet",
        "wong-preact-resnet",
        _depth,
        _RESNET,
        lacks=("bn1", "bn"),
        assumes="shortcuts that read the input before its activation, as RobustBench's do",
    ),
)


def recognise(weights: Weights) -> tuple[Layout | None, Weights]:
    """The layout that the keys are in, if any, and the weights that its network reads."""
    for layout in LAYOUTS:
        bare = without_common_prefix(weights, layout.fits)
        if layout.fits(bare):
            return layout, {key: tensor for key, tensor in bare.items() if not key.startswith(layout.unused)}
    return None, weights
