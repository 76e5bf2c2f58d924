"""Run a model whose weights stand still with its eval-mode BatchNorm folded into the layers before it.

The model is neither copied nor changed: its calls to torch's functions are watched once, and rewritten from then on.
So subclasses, hooks and forward methods that cannot be traced all work.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

LINEAR_MAPS = (functional.conv1d, functional.conv2d, functional.conv3d, functional.linear)
METADATA = (int, torch.Size, torch.dtype, torch.device)
_RECOMPUTES = "the model manages its saved activations"


class Norm(NamedTuple):
    """A call of `batch_norm`, after its input and under its own argument names."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def as_affine(self) -> tuple[Tensor, Tensor]:
        """The scale and shift, each [channels], that it amounts to in eval mode."""
        scale = (self.running_var + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = -self.running_mean * scale
        return scale, shift if self.bias is None else shift + self.bias


@dataclass
class Layer:
    """A convolution or matrix product, and the norm that alone reads its output, if there is one."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # that it ran in: a model may keep some layers out of autocast
    norm: Norm | None = None

    def folded(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.weight, self.bias
        if self.norm is not None:
            scale, shift = self.norm.as_affine()
            weight = torch.mul(weight, scale.view(-1, *[1] * (weight.ndim - 1)), out=torch.empty_like(weight))
            bias = shift if bias is None else torch.addcmul(shift, bias, scale)
        return weight.to(self.dtype), None if bias is None else bias.to(self.dtype)


def _linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any, **options: Any) -> Any:
    return input, weight, bias, rest, options


class _Watcher(TorchFunctionMode):
    """Counts how often each tensor's values are read."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: Counter[Tensor] = Counter()  # tensors hash by identity
        self.layers: dict[Tensor, Layer] = {}  # by output
        self.nodes: dict[Tensor, Node | None] = {}  # each output's, before anything can change it in place
        self.norms: list[tuple[Tensor, Norm]] = []  # with input

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, METADATA):
            self.reads.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if func in LINEAR_MAPS:
            _, weight, bias, _, _ = _linear_arguments(*args, **kwargs)
            self.layers[result] = Layer(weight, bias, result.dtype)
            self.nodes[result] = result.grad_fn
        elif func is functional.batch_norm:
            self.norms.append((args[0], Norm(*args[1:], **kwargs)))
        return result


def _count_gradient_paths(outputs: list[Tensor]) -> Counter[Node | None]:
    """How many edges lead to each node of the autograd graph. They show TorchScript's reads, which no watcher sees."""
    edges: Counter[Node | None] = Counter()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None:
            edges[node] += 1
            if edges[node] == 1:
                waiting += [earlier for earlier, _ in node.next_functions]
    return edges


def lasting_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Those that can be known by identity. Each attack works on fresh copies of all other buffers."""
    tensors: list[Tensor | None] = []
    for module in modules:
        tensors += module._parameters.values()
        if isinstance(module, _BatchNorm):
            tensors += module._buffers.values()
    return [tensor for tensor in tensors if tensor is not None]


def find_layers(model: nn.Module, x: Tensor) -> list[Layer]:
    """Watch one pass of an attack, in the model's present modes.

    The result holds the model's own tensors, so it follows their training. It is empty under activation checkpointing,
    which would repeat part of the pass unfolded.
    """
    try:
        with torch.enable_grad(), disable_saved_tensors_hooks(_RECOMPUTES), _Watcher() as watcher:
            output = model(x.detach().requires_grad_())
    except RuntimeError as error:
        if _RECOMPUTES not in str(error):
            raise
        return []
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    reads, paths = watcher.reads + Counter(outputs), _count_gradient_paths(outputs)
    owned = set(lasting_tensors(model.modules()))

    def is_private(*tensors: Tensor | None) -> bool:
        """Neither computed on the fly (weight normalisation) nor read a second time (tied weights)."""
        return all(tensor is None or (tensor in owned and reads[tensor] == 1) for tensor in tensors)

    def has_one_reader(result: Tensor) -> bool:
        return reads[result] == 1 and result.grad_fn is watcher.nodes[result] and paths[result.grad_fn] <= 1

    layers = {output: layer for output, layer in watcher.layers.items() if is_private(layer.weight, layer.bias)}
    for source, norm in watcher.norms:
        if norm.training or not is_private(norm.running_mean, norm.running_var, norm.weight, norm.bias):
            continue
        # Only where the ranks agree do the layer's outputs run along dimension 1, which the norm scales.
        if source in layers and has_one_reader(source) and source.ndim == layers[source].weight.ndim:
            layers[source].norm = norm
    return list(layers.values())


class Folded(TorchFunctionMode):
    """Inside `with Folded(layers):` the model uses its weights of this moment, folded and cast once.

    An eval-mode norm that no layer can absorb becomes one multiply-add, unless autocast has narrowed its input.
    """

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        with torch.no_grad():  # keyed by id, since torch.compile cannot look up a tensor
            self.weights = {id(layer.weight): layer.folded() for layer in layers}
            self.absorbed = {id(layer.norm.running_mean) for layer in layers if layer.norm is not None}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LINEAR_MAPS:
            x, weight, bias, rest, options = _linear_arguments(*args, **kwargs)
            return func(x, *self.weights.get(id(weight), (weight, bias)), *rest, **options)
        if func is functional.batch_norm and id(args[1]) in self.absorbed:
            return args[0]
        # With no layers the model may be checkpointed, and its second pass must save the same tensors as this one.
        if func is functional.batch_norm and self.weights:
            x, norm = args[0], Norm(*args[1:], **kwargs)
            # batch_norm makes any other layout contiguous, and a later .view may count on that.
            is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
            if is_dense and not norm.training and x.dtype == norm.running_mean.dtype:
                # On a CPU, this gradient takes a third of the time of batch_norm's.
                scale, shift = (part.view(-1, *[1] * (x.ndim - 2)) for part in norm.as_affine())
                return torch.addcmul(shift, x, scale)
        return func(*args, **kwargs)
