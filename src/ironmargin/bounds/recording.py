"""Watching a forward pass at PyTorch's dispatcher, where every operation shows, however the model spells it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ironmargin.errors import InputError

# These read only a tensor's shape and type.
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
# These take values out of PyTorch's sight without passing through the dispatcher.
_EXITS = {"numpy", "tolist", "__array__", "__dlpack__"}
# These copy the tensors in a list as numbers, also unseen. torch.Tensor([...]) does so through the last four.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__"}


class UnsupportedOperation(InputError):
    """The model does something that has no bound here."""


def unsupported(what: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"The model cannot be bounded, because it uses {what}. Bounds pass through linear layers, convolutions, "
        "BatchNorm, sums, pooling, reshapes, normalisation by constants, and ReLU, SiLU, GELU, tanh and sigmoid. "
        'Randomised smoothing (method "smoothing") takes any model, under ℓ₂.'
    )


@dataclass(frozen=True)
class Variable:
    """A tensor that depends on the input: the output of the call at `position`, or the input itself at −1."""

    position: int
    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_first_output: bool = True


@dataclass(frozen=True)
class Call:
    """An operation that read the input or something computed from it. ATen's argument `self` is called `x` here."""

    name: str
    arguments: dict[str, Any]
    output: Any


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _tensors(values: Any) -> Iterable[Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


class Recording(TorchDispatchMode):
    """The calls that lead on from x. It refuses at once whatever could carry the input's values past it unseen."""

    def __init__(self, x: Tensor, *, allow_random: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.results: dict[int, Variable] = {}
        self._allow_random = allow_random
        self._variables: dict[int, Variable] = {}
        self._variable_memory: dict[int, list[Tensor]] = {}  # holding the tensors keeps their addresses from reuse
        self._constant_memory: set[int] = set()
        self._follow(x, -1)

    def run(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        # TorchScript's optimiser would fuse operations into kernels that bypass the dispatcher.
        with torch.jit.optimized_execution(False), _Exits(self), self:
            return forward(x)

    def variable(self, tensor: Tensor) -> Variable | Tensor:
        """The tensor as a variable, or itself if it is a constant."""
        if id(tensor) in self._variables:
            return self._variables[id(tensor)]
        if _memory(tensor) in self._variable_memory:
            raise unsupported("a tensor that was changed in place through another view of it")
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, schema = kwargs or {}, func.overloadpacket.__name__, func._schema.arguments
        given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        defaults = {argument.name: argument.default_value for argument in schema}
        arguments = defaults | tree_map_only(Tensor, self.variable, given)
        reads_input = name not in _SHAPE_ONLY and any(isinstance(leaf, Variable) for leaf in tree_leaves(arguments))
        if torch.Tag.nondeterministic_seeded in func.tags and not self._allow_random and "attention" not in name:
            raise unsupported(f"random numbers (`{name}`) in eval mode")
        written = list(_tensors([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]))
        if any(_memory(tensor) in self._constant_memory for tensor in written):
            raise unsupported(f"`{name}` to change a constant that it has already read")
        if reads_input:
            # The next layers must see such a constant as it was, and not as this call leaves it.
            before = {id(tensor): tensor.clone() for tensor in written if id(tensor) not in self._variables}
            arguments = tree_map_only(Tensor, lambda tensor: before.get(id(tensor), tensor), arguments)
            self._constant_memory.update(map(_memory, _tensors(arguments)))

        output = func(*args, **kwargs)
        if not reads_input and not any(id(tensor) in self._variables for tensor in written):
            return output
        outputs = list(_tensors(output))
        shows_values = torch.Tag.dynamic_output_shape in func.tags and (name != "index" or _indexes_by_input(arguments))
        if (
            shows_values
            or not outputs
            or len(outputs) < len([leaf for leaf in tree_leaves(output) if leaf is not None])
        ):
            shown = "item()" if name == "_local_scalar_dense" else name
            raise unsupported(f"`{shown}`, so its course can depend on the input's values")
        if torch.Tag.inplace_view not in func.tags:
            for tensor in written:
                for view in self._variable_memory.setdefault(_memory(tensor), [tensor]):
                    self._variables.pop(id(view), None)
        renamed = {"x" if key == "self" else key: value for key, value in arguments.items()}
        self.calls.append(Call(name, renamed, output))
        for number, tensor in enumerate(outputs):
            self._follow(tensor, len(self.calls) - 1, is_first_output=number == 0)
        return output

    def _follow(self, tensor: Tensor, position: int, *, is_first_output: bool = True) -> None:
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        self._variables[id(tensor)] = Variable(position, tensor, tuple(tensor.shape), strides, is_first_output)
        self._variable_memory.setdefault(_memory(tensor), []).append(tensor)
        self.results.setdefault(position, self._variables[id(tensor)])


def _indexes_by_input(arguments: dict[str, Any]) -> bool:
    return any(isinstance(index, Variable) for index in arguments["indices"])


class _Exits(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _EXITS and isinstance(self._recording.variable(args[0]), Variable):
            raise unsupported(f"`{name}` to compute outside PyTorch")
        listed = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, list | tuple)]
        read = _tensors(listed if name in _CONSTRUCTORS else args if name in _CONVERSIONS else ())
        if any(isinstance(self._recording.variable(tensor), Variable) for tensor in read):
            shown = name if name in _CONSTRUCTORS else "item()"
            raise unsupported(f"`{shown}`, so its course can depend on the input's values")
        # Assigning to `.data` swaps a tensor's contents with no operation at all.
        is_data = name == "__set__" and getattr(func.__self__, "__name__", "") == "data"
        if is_data and any(isinstance(self._recording.variable(tensor), Variable) for tensor in _tensors(args)):
            raise unsupported("an assignment to `.data`")
        return func(*args, **(kwargs or {}))
