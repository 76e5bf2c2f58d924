"""What one forward pass shows of a frozen model: its layers, and which of its norms can be folded into them."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Pair = tuple[int, int]

LINEAR_MAPS = (functional.conv1d, functional.conv2d, functional.conv3d, functional.linear)
RELUS = (functional.relu, torch.relu, Tensor.relu)
POOL_DEFAULTS = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
METADATA = (int, torch.Size, torch.dtype, torch.device)
THIN = 4  # input channels: an image's, as opposed to a hidden layer's


class Norm(NamedTuple):
    """A call of `batch_norm`, after its input and under its own argument names."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def is_same(self, other: "Norm") -> bool:
        return all(self[i] is other[i] for i in range(4)) and (self.training, self.eps) == (other.training, other.eps)


@dataclass
class FoldableLayer:
    """A convolution or matrix product, and what follows it. Each follower alone reads the output before it."""

    weight: Tensor
    bias: Tensor | None
    norm: Norm | None = None
    relu: bool = False
    pool: bool = False  # 2×2 max pooling, and only after a ReLU


@dataclass
class Survey:
    """It holds the model's own tensors, so it follows their training. The counts are for one example."""

    layers: list[FoldableLayer] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)  # in eval mode
    channels_last: bool = False  # whether the layout of its feature maps is ours to choose
    views_maps: bool = False  # with a .view that fails on channels-last ones
    has_gelu: bool = False  # of feature maps
    has_own_backward: bool = False  # in an autograd.Function
    outputs: int = 0  # of all layers
    products: int = 0  # multiply-adds, outside the first and last layers
    usable: bool = False  # whether the rewritten model gave the model's answers
    is_telling: bool = True  # a head that starts at zero gives the same answers whatever comes before it


def linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any, **options: Any) -> Any:
    return input, weight, bias, rest, options


def pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def is_halving(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> bool:
    """Whether these arguments of `max_pool2d` pool plain 2×2 windows."""
    is_plain = not rest and options.items() <= POOL_DEFAULTS.items()
    return is_plain and pair(kernel_size) == pair(stride or kernel_size) == (2, 2)


def reader_of(func: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """Which of a layer's followers this call would be: "relu", "pool" or neither."""
    if func in RELUS:
        return None if kwargs.get("inplace") else "relu"
    return "pool" if func is functional.max_pool2d and is_halving(*args, **kwargs) else None


def is_at_an_end(x: Tensor, func: Callable[..., Any]) -> bool:
    """Whether a layer reads an image, or is part of a head."""
    return x.ndim <= 2 if func is functional.linear else x.ndim == 4 and x.shape[1] <= THIN


class _Watcher(TorchFunctionMode):
    """Counts how often each tensor's values are read. Tensors hash by identity."""

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.survey = survey
        self.reads: Counter[Tensor] = Counter()
        self.made: set[Tensor] = set()
        self.layers: dict[Tensor, FoldableLayer] = {}  # by output
        self.norms: list[tuple[Tensor, Norm]] = []  # with input
        self.results: dict[tuple[str, Tensor], Tensor] = {}  # of a norm, a ReLU or a pooling, by kind and input

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if torch.compiler.is_compiling() or isinstance(result, METADATA):
            return result
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.reads.update(given)
        self.made |= {leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)} - set(given)
        if func in LINEAR_MAPS:
            x, weight, bias, _, _ = linear_arguments(*args, **kwargs)
            self.layers[result] = FoldableLayer(weight, bias)
            self.survey.outputs += result.numel()
            self.survey.products += 0 if is_at_an_end(x, func) else result.numel() * weight[0].numel()
        elif func is functional.batch_norm:
            self.norms.append((args[0], Norm(*args[1:], **kwargs)))
            self.results["norm", args[0]] = result
        elif func is functional.gelu:
            self.survey.has_gelu |= result.ndim == 4
        elif reader := reader_of(func, args, kwargs):
            self.results[reader, given[0]] = result
        return result

    def is_private(self, *tensors: Tensor | None) -> bool:
        """Neither computed on the fly (weight normalisation) nor read a second time (tied weights)."""
        return all(tensor is None or (tensor not in self.made and self.reads[tensor] == 1) for tensor in tensors)

    def only_read_by(self, reader: str, tensor: Tensor | None) -> Tensor | None:
        """That reader's result, if nothing else read the tensor."""
        return None if tensor is None or self.reads[tensor] != 1 else self.results.get((reader, tensor))

    def conclude(self) -> list[tuple["weakref.ref[Tensor]", FoldableLayer | None]]:
        """Fill in the survey. Returns each tensor that the pass made, with the layer whose output it is."""
        layers = {output: layer for output, layer in self.layers.items() if self.is_private(layer.weight, layer.bias)}
        self.survey.layers = list(layers.values())
        for source, norm in self.norms:
            if not norm.training and self.is_private(*norm[:4]):
                self.survey.norms.append(norm)
                # Only where the ranks agree do the layer's outputs run along dimension 1, which the norm scales.
                if source in layers and self.reads[source] == 1 and source.ndim == layers[source].weight.ndim:
                    layers[source].norm = norm
        for output, layer in layers.items():
            rectified = self.only_read_by("relu", output if layer.norm is None else self.results["norm", output])
            layer.relu, layer.pool = rectified is not None, self.only_read_by("pool", rectified) is not None
        return [(weakref.ref(tensor), layers.get(tensor)) for tensor in self.made]


@torch.no_grad()
def watch(model: Callable[..., Any], x: Tensor, extras: Sequence[Any] = ()) -> Survey:
    """Watch one pass, in the model's present modes."""
    survey = Survey(channels_last=True)
    with _Watcher(survey) as watcher:
        _output = model(x, *extras)
    made = watcher.conclude()
    del watcher
    # What is still alive was returned, or kept by a hook or a module. Whoever reads it expects the model's own.
    for reference, layer in made:
        if (kept := reference()) is not None:
            survey.channels_last &= kept.ndim != 4
            if layer is not None:
                layer.norm, layer.relu, layer.pool = None, False, False
    survey.outputs, survey.products = survey.outputs // len(x), survey.products // len(x)
    return survey
