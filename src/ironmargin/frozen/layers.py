"""A frozen model's calls to torch, rewritten to give the same answers sooner."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ironmargin.frozen import operators
from ironmargin.frozen.convolutions import FrozenConvolution
from ironmargin.frozen.survey import (
    LINEAR_MAPS,
    RELUS,
    THIN,
    FoldableLayer,
    Norm,
    Survey,
    is_at_an_end,
    linear_arguments,
    reader_of,
)

FLATTENERS = (Tensor.flatten, torch.flatten, Tensor.view, Tensor.reshape, Tensor.mean, functional.adaptive_avg_pool2d)
_RESHAPERS = "view view_as reshape reshape_as flatten ravel contiguous to"
_LAYOUT_READERS = """
    is_contiguous stride dim_order as_strided as_strided_ resize_ resize_as_ numpy untyped_storage data_ptr
    register_hook
"""
# Calls that copy in one layout and make a view in the other, and calls that show the layout or write unseen.
RESHAPERS, LAYOUT_READERS = (
    {getattr(home, name) for name in names.split() for home in (torch, Tensor) if hasattr(home, name)}
    for names in (_RESHAPERS, _LAYOUT_READERS)
)
LAYOUT_READERS.add(Tensor.data.__get__)  # type: ignore[attr-defined]
REWRITTEN = {*LINEAR_MAPS, *FLATTENERS, *RELUS, functional.batch_norm, functional.max_pool2d}
WATCHED = REWRITTEN | RESHAPERS | LAYOUT_READERS | {functional.gelu}
LARGE_HEAD = 100_000  # weights
UNFORESEEN = "The model did not run as it did when it was surveyed."


class _Unread(Tensor):
    """Stands for an output that folding never computes. It has no values, so only its one reader can take it."""

    reader: str | None = None
    grad_mode: bool  # which the reader must share
    result: Tensor  # what that reader should give
    layers: "QuickLayers"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)).layers.give_up()

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        self.layers.give_up()  # whoever asks is about to hook its gradient


def _affines(norms: list[Norm]) -> dict[int, tuple[Norm, Tensor, Tensor]]:
    """The scale and shift, each [channels], that each norm amounts to, in a few operators for all of them."""
    if not norms:
        return {}
    weights = [torch.ones_like(norm.running_var) if norm.weight is None else norm.weight for norm in norms]
    biases = [torch.zeros_like(norm.running_var) if norm.bias is None else norm.bias for norm in norms]
    variances = torch._foreach_add([norm.running_var for norm in norms], [norm.eps for norm in norms])
    scales = torch._foreach_div(weights, torch._foreach_sqrt(variances))
    shifts = torch._foreach_addcmul(biases, [norm.running_mean for norm in norms], scales, -1)
    return {id(each[0].running_mean): each for each in zip(norms, scales, shifts, strict=True)}


def is_in_own_function() -> bool:
    """Whether an autograd.Function is running, which is what turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _convolve(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return torch.conv2d(operators.channels_last(x), *arguments, **options)


class Flattening(TorchFunctionMode):
    """Lets a model that was written for channels-first maps flatten channels-last ones, and speeds their GELU."""

    has_copied = False  # whether a .view would have failed

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_eager, x = not torch.compiler.is_compiling(), args[0] if args and func in FLATTENERS else None
        # Not a leaf: a weight would keep its hook after the pass.
        if is_eager and x is not None and x.grad_fn is not None and x.ndim == 4 and x.stride(1) == 1:
            x.register_hook(operators.channels_last)  # a gradient in the other layout slows every layer it meets
        if func is functional.gelu and is_eager and len(args) == 1 and "out" not in (kwargs or {}):
            return operators.gelu(*args, **(kwargs or {}))
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            output = Tensor.reshape(*args)
            if is_eager and not args[0].is_contiguous():
                self.has_copied |= output._base is None
            return output
        return func(*args, **(kwargs or {}))


class QuickLayers(Flattening):
    """Inside `with QuickLayers(survey):` the model uses its weights of this moment, prepared once.

    A norm in eval mode is folded into the layer before it, or else becomes one multiply-add. Convolutions run
    channels-last, and on a CPU they take in the ReLU and the pooling after them. A pass that reads or keeps an output
    that was folded away, or whose answers may depend on the layout, raises a RuntimeError.

    `narrow` is the type of the autocast that passes may run in. `exact_ends` keeps the first and last layers out of
    it: bfloat16 resolves a pixel to about 1/255 and a logit to about 1/30, too coarsely for a search.
    """

    @torch.no_grad()
    def __init__(self, survey: Survey, *, narrow: torch.dtype | None = None, exact_ends: bool = False) -> None:
        super().__init__()
        self.channels_last, self.exact_ends = survey.channels_last, exact_ends
        self.is_checked = False  # whether its passes are a check, on a few examples, of what large batches will run
        self.has_own_backward = survey.has_own_backward
        self.compiles = False  # whether torch.compile is ours. A model's own is left alone.
        self.affines = _affines(survey.norms)  # keyed by id, since torch.compile cannot look up a tensor
        self.layers: dict[int, tuple[FoldableLayer, Any, Any]] = {}  # with its weight and bias, wide and narrow
        casts: list[tuple[Tensor, Tensor]] = []

        def to_narrow(wide: Tensor) -> Tensor:
            casts.append((torch.empty_like(wide, dtype=narrow), wide))
            return casts[-1][0]

        for layer in survey.layers:
            weight, bias = layer.weight, layer.bias
            if layer.norm is not None:
                _, scale, shift = self.affines[id(layer.norm.running_mean)]
                weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
                bias = shift if bias is None else torch.addcmul(shift, bias, scale)
            if weight.ndim == 4 and self.channels_last:
                weight = weight.contiguous(memory_format=torch.channels_last)
            narrowed = weight, bias
            if narrow is not None and weight.dtype == torch.float32:
                narrowed = to_narrow(weight), None if bias is None else to_narrow(bias)
            self.layers[id(layer.weight)] = layer, (weight, bias), narrowed
        if casts:  # all in one launch
            copies, originals = zip(*casts, strict=True)
            torch._foreach_copy_(copies, originals)
        self.convolutions: dict[tuple[int, torch.dtype | None], FrozenConvolution] = {}
        self.awaited: dict[int, tuple[Tensor, Tensor]] = {}  # for each norm: the input it should get, and its output
        self.unread: list[weakref.ref[Tensor]] = []
        self.reshaped: list[tuple[Tensor, int]] = []  # each with its count of writes
        self.has_convolved = self.has_given_up = False  # in this pass

    def check_pass(self) -> None:
        """Call it after each pass."""
        self.awaited.clear()
        is_written = any(tensor._version != count for tensor, count in self.reshaped)
        unread, self.unread, self.reshaped, self.has_convolved = self.unread, [], [], False
        if self.has_given_up or is_written or any(reference() is not None for reference in unread):
            self.give_up()

    def give_up(self) -> NoReturn:
        self.has_given_up = True  # since the model may catch the error
        raise RuntimeError(UNFORESEEN)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if func not in REWRITTEN or not self.compiles:
                return func(*args, **kwargs)
        else:
            if is_in_own_function():
                self.has_own_backward |= self.is_checked
                if not self.has_own_backward:  # its backward method, which we cannot watch, has not been checked
                    self.give_up()
            if func not in WATCHED:
                return func(*args, **kwargs)
        if func in LINEAR_MAPS:
            x, weight, bias, rest, options = linear_arguments(*args, **kwargs)
            kind = x.device.type
            if self.exact_ends and torch.is_autocast_enabled(kind) and self._is_an_end(func, x, weight):
                narrow = torch.get_autocast_dtype(kind) if len(weight) > THIN else None  # an image must stay exact
                with torch.autocast(kind, enabled=False):
                    return self._layer(func, x.to(weight.dtype), weight, bias, rest, options, narrow)
            return self._layer(func, x, weight, bias, rest, options)
        if args and isinstance(unread := args[0], _Unread) and unread.reader:
            if (unread.reader, unread.grad_mode) != (reader_of(func, args, kwargs), torch.is_grad_enabled()):
                self.give_up()
            return unread.result
        if func is functional.max_pool2d and not torch.compiler.is_compiling():
            return operators.max_pool(*args, **kwargs)
        if func is functional.batch_norm:
            return self._norm(args[0], Norm(*args[1:], **kwargs))
        if not self.channels_last:
            return func(*args, **kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if not torch.compiler.is_compiling() and self.has_convolved and args:
            self._watch_layout(func, args[0], result, kwargs)
        return result

    def _watch_layout(self, func: Any, x: Tensor, result: Any, options: Any) -> None:
        """A write must reach the tensors that it would have reached with contiguous maps, and no others."""
        if func in LAYOUT_READERS and not isinstance(x, torch.nn.Parameter):
            is_reshaped = x._base is not None or any(x is each for each, _ in self.reshaped)
            if is_reshaped or not x.is_contiguous():
                self.give_up()
        if func in RESHAPERS and (func is not Tensor.to or "memory_format" in options):
            is_view = result is x or result._base is x
            # Contiguous maps would have given a view too, unless they had been permuted or sliced first.
            if not is_view or x._base is not None or "memory_format" in options:
                self.reshaped += [(each, each._version) for each in (x, result) if not each.is_inference()]

    def _is_an_end(self, func: Any, x: Tensor, weight: Tensor) -> bool:
        """A head's large hidden layer is none, if what it reads has been rounded already."""
        layer = self.layers.get(id(weight), (None,))[0]
        is_hidden = layer is not None and layer.relu and func is functional.linear and x.dtype != weight.dtype
        return is_at_an_end(x, func) and not (is_hidden and weight.numel() >= LARGE_HEAD)

    def _layer(
        self,
        func: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rest: Any,
        options: Any,
        narrow: torch.dtype | None = None,
    ) -> Tensor:
        """`narrow` is the type that the next layer will round to, if this one is kept out of autocast."""
        run: Any = operators.multiply if func is functional.linear else func
        if is_channels_last := func is torch.conv2d and self.channels_last and x.ndim == 4:
            run = _convolve
            if not torch.compiler.is_compiling():
                self.has_convolved = True
        layer, wide, narrowed = self.layers.get(id(weight), (None, (), ()))
        if layer is None or layer.bias is not bias or (layer.norm is not None and x.ndim != weight.ndim):
            return run(x, weight, bias, *rest, **options)
        prepared = narrowed if torch.is_autocast_enabled(x.device.type) else wide
        if is_channels_last and x.is_cpu and not torch.compiler.is_compiling():
            if (convolution := self.convolutions.get(key := (id(weight), narrow))) is None:
                convolution = self.convolutions[key] = FrozenConvolution(
                    layer.relu, layer.pool, narrow, self.is_checked
                )
            output = convolution(x, *prepared, *rest, **options)
            output = self._stand_in(output, "pool", convolution.unpooled) if layer.pool else output
            output = self._stand_in(output, "relu") if layer.relu else output
        else:
            output = run(x, *prepared, *rest, **options)
        if layer.norm is None:
            return output
        # torch.compile drops this second layer, unless something reads it after all.
        stand_in = run(x, weight, bias, *rest, **options) if torch.compiler.is_compiling() else self._stand_in(output)
        self.awaited[id(layer.norm.running_mean)] = stand_in, output
        return stand_in

    def _stand_in(self, result: Tensor, reader: str | None = None, shape: Any = None) -> Tensor:
        stand_in = Tensor._make_wrapper_subclass(
            _Unread, shape or result.shape, dtype=result.dtype, device=result.device
        )
        stand_in.reader, stand_in.grad_mode, stand_in.result = reader, torch.is_grad_enabled(), result
        stand_in.layers = self
        self.unread.append(weakref.ref(stand_in))
        return stand_in

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        known, scale, shift = self.affines.get(id(norm.running_mean), (None, x, x))
        if known is not None and known.is_same(norm):
            stand_in, output = self.awaited.pop(id(norm.running_mean), (None, x))
            if x is stand_in:
                return output
            # batch_norm makes any other layout contiguous, and a later .view may count on that.
            is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
            shape = (-1, *[1] * (x.ndim - 2))
            # On a CPU, these gradients take a third to a half of the time of batch_norm's.
            if is_dense and x.dtype == scale.dtype:
                return torch.addcmul(shift.view(shape), x, scale.view(shape))
            if x.is_cpu and x.dtype == torch.bfloat16 and x.requires_grad and not torch.compiler.is_compiling():
                return operators.NarrowNorm.apply(x, norm, scale.view(shape))
        return functional.batch_norm(x, *norm)
