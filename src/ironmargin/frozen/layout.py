"""Training passes whose feature maps are channels-last, which is quicker, without the model being able to tell.

The layout decides whether `view` works, whether `flatten` or `contiguous` copies (so whether a write through the result
reaches the map), and which mask dropout draws. No trial can rule these out, since a branch may first run in any step.
So there are two safe ways. A model made only of libraries' own layers takes channels-last tensors as they are. In any
other, a map stays channels-last while calls that cannot tell read it, and is put back before any other call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from ironmargin.frozen.form import is_compiled, last_survey
from ironmargin.frozen.layers import Flattening, is_in_own_function
from ironmargin.frozen.operators import channels_last
from ironmargin.runtime.guards import Model, owner_of

# Code that is written and tested for both layouts.
LIBRARIES = ("torch.nn.modules.", "torch.nn.parallel.", "torchvision.", "timm.", "transformers.", "ironmargin.models.")
_TORCH_FUNCTIONS = ("torch", "torch.nn.functional", "torch._C._nn")
_DRAW_IN_MEMORY_ORDER = (nn.Dropout, nn.AlphaDropout, nn.RReLU)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_BLIND_NAMES = """
    add sub mul div neg pow square sqrt rsqrt abs exp clamp clamp_min clamp_max maximum minimum cat concat mean sum
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __pow__ __neg__
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus sigmoid tanh hardtanh hardswish hardsigmoid
    batch_norm group_norm max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d
    pad interpolate dropout2d size dim numel __len__ is_floating_point
"""
# Calls that make no view, draw nothing in memory order, and give contiguous results for contiguous arguments.
BLIND = {
    getattr(home, name + in_place)
    for name in _BLIND_NAMES.split()
    for in_place in ("", "_")
    for home in (torch, functional, Tensor)
    if hasattr(home, name + in_place)
} | {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")}

_trained: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()  # whether we made its weights channels-last


def takes_either_layout(model: nn.Module) -> bool:
    """Whether all the code that it runs is a library's, so with no forward method, hook or function of a user's."""
    if any(getattr(torch_module, f"_global{name}") for name in _HOOKS):
        return False
    for module in model.modules():
        state, kind = vars(module), type(module)
        code = (kind, kind.forward, *filter(callable, state.values()))
        if (
            not all(map(_is_a_librarys, code))
            or any(state[name] for name in _HOOKS)
            or any(weight is not None and weight._backward_hooks for weight in module._parameters.values())
            or (isinstance(module, _DRAW_IN_MEMORY_ORDER) and getattr(module, "p", 1) > 0)
        ):
            return False
    return True


def _is_a_librarys(code: Any) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None) or ""  # a partial has `func`
    return home.startswith(LIBRARIES) or home in _TORCH_FUNCTIONS


@contextmanager
def laid_out_for_training(model: nn.Module, weights: torch.memory_format) -> Iterator[None]:
    """Inside the block, `training_form` needs no attack's word for this model, whose `weights` have that layout."""
    _trained[model] = weights == torch.channels_last
    try:
        yield
    finally:
        del _trained[model]


def training_form(model: Model) -> Callable[..., Any]:
    """The model with channels-last feature maps, where that is likely to pay. Its values and gradients are its own."""
    if (owner := owner_of(model)) is None or torch.compiler.is_compiling():
        return model
    network = next((each for each in (owner, *owner.children()) if each in _trained), None)  # it may be wrapped
    survey, owns_weights = last_survey(network or owner), network is not None and _trained[network]
    pays = survey.usable and survey.channels_last and not survey.views_maps
    if not pays and network is None:
        return model
    is_safe = takes_either_layout(owner)

    def forward(x: Tensor, *extras: Any) -> Any:
        is_ready = x.ndim != 4 or x.is_contiguous(memory_format=torch.channels_last)  # as any grey image is
        if is_safe and pays and x.ndim == 4 and (not is_ready or (survey.has_gelu and x.is_cpu)):
            with Flattening():
                return model(x.contiguous(memory_format=torch.channels_last), *extras)
        if is_safe or x.ndim != 4 or survey.views_maps or (is_ready and network is None) or _may_run_unseen(owner):
            return model(x, *extras)
        with _Convolving(any_weights=owns_weights):  # with such weights, a callback has added code since
            return model(x.contiguous() if owns_weights else x, *extras)

    return forward


def _may_run_unseen(model: nn.Module) -> bool:
    """Compiled code and TorchScript tell Python nothing of their calls, and a model may call any scripted function."""
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in model.modules())
    scripts: Any = torch.jit._state._python_cu
    return is_scripted or is_compiled(model) or bool(scripts.get_functions())


class _Convolving(TorchFunctionMode):
    """Makes a `_Map` of each convolution's output that would have been contiguous."""

    def __init__(self, *, any_weights: bool) -> None:
        super().__init__()
        self.any_weights = any_weights

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d and len(args) > 1 and _is_in_sight():
            x, weight, *rest = args
            with torch._C.DisableTorchFunctionSubclass():
                if x.ndim == 4 and _is_usual(x) and (self.any_weights or _is_usual(weight)):
                    return _marked(func(x if type(x) is _Map else _entering(x), _entering(weight), *rest, **kwargs))
        return func(*args, **kwargs)


class _Map(Tensor):
    """A channels-last feature map in place of a contiguous one. It also guards itself after the pass, if it is kept."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            given = _tensors_in((args, kwargs))
            is_idle = func is functional.dropout and not (kwargs["training"] and kwargs["p"])
            if (func in BLIND or is_idle) and "out" not in kwargs and _is_in_sight() and all(map(_may_mix, given)):
                result = func(*args, **kwargs)
                for each in _tensors_in([result]):
                    if each.ndim != 4 and not each.is_contiguous():
                        each.data = each.contiguous()
                    elif each.ndim == 4 and not any(each is other for other in given):
                        _marked(each)
                return result
            for each in given:
                if type(each) is _Map:
                    _put_back(each)
        return func(*args, **kwargs)


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += _tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def _is_usual(x: Tensor) -> bool:
    """Whether the model, left alone, would hold a contiguous tensor here that torch cannot take for channels-last."""
    if type(x) not in (Tensor, nn.Parameter):
        return type(x) is _Map
    return x.is_contiguous() and (x.ndim != 4 or x.stride()[1:] == (x.shape[2] * x.shape[3], x.shape[3], 1))


def _may_mix(x: Tensor) -> bool:
    """Beside a map, a plain tensor gets a channels-last gradient, which a hook on it could tell."""
    return type(x) is _Map or (_is_usual(x) and not (x.requires_grad and x.ndim > 2 and x.shape[-2:] != (1, 1)))


def _is_in_sight() -> bool:
    """Not while compiling, nor inside an autograd.Function, whose backward method could tell."""
    return not torch.compiler.is_compiling() and not is_in_own_function()


def _entering(x: Tensor) -> Tensor:
    copy = x.clone(memory_format=torch.channels_last)
    if copy.requires_grad:
        copy.register_hook(_contiguous)
    return copy


def _marked(maps: Tensor) -> Tensor:
    maps.__class__ = _Map
    return maps


def _put_back(maps: Tensor) -> None:
    """Make it the tensor that the model would have had. No view of it exists yet, so it can move to other memory."""
    maps.__class__ = Tensor
    maps.data = maps.detach().clone(memory_format=torch.contiguous_format)
    if (node := maps.grad_fn) is None:
        return
    # The model's own hooks run between these two, and a gradient in the other layout slows every layer it meets.
    maps.register_hook(_contiguous)
    node.register_prehook(lambda gradients: tuple(map(_quick, gradients)))
    # An activation's gradient reads its output, which the model may yet change through `.data`.
    values, writes = maps.detach(), maps._version

    def unchanged(values: Tensor) -> Tensor:
        if values._version != writes:  # torch leaves its own check out for a tensor with hooks
            raise RuntimeError(f"The output of {name} is needed for its gradient, and was modified in place.")
        return values

    name = node.name()
    with suppress(AttributeError, RuntimeError):  # it keeps none, or checkpointing does that
        node._raw_saved_result.register_hooks(lambda _: values, unchanged)  # type: ignore[attr-defined]


def _quick(gradient: Tensor | None) -> Tensor | None:
    return channels_last(gradient) if gradient is not None and gradient.ndim == 4 else gradient


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()
