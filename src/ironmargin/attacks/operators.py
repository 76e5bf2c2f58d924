"""Quicker forms of torch's operators, for weights that stand still and inputs whose gradient is all that is wanted."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ironmargin.attacks.survey import Norm, is_at_an_end

POOL_DEFAULTS = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
LARGE_PRODUCT = 5_000_000  # multiply-adds, below which the copies to and from oneDNN cost what it saves


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def channels_last(x: Tensor) -> Tensor:
    if x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last):
        return x
    # Unlike contiguous(memory_format=...), this also marks a one-channel image as channels-last.
    batch, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).flatten().view(batch, height, width, channels).permute(0, 3, 1, 2)


class _ThinConvolution(torch.autograd.Function):
    """A convolution of an image, with its input gradient as a matrix product.

    oneDNN pads the image's one or three channels to a full vector, which makes this one gradient a third of a small
    network's time.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.weight, ctx.geometry = weight, (x.shape[2:], weight.shape[2:], 1, padding, stride)
        return torch.conv2d(channels_last(x), weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        patches = torch.bmm(ctx.weight.flatten(1).T.expand(len(gradient), -1, -1), gradient.flatten(2))
        return functional.fold(patches, *ctx.geometry), None, None, None, None


class NarrowNorm(torch.autograd.Function):
    """A frozen norm of bfloat16 maps. Its gradient is one product, but its shift is too fine to round to bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        ctx.scale = scale.to(x.dtype)
        return functional.batch_norm(x, *norm)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.scale, None, None


class _LargeProduct(torch.autograd.Function):
    """A float32 linear layer by oneDNN. torch would give it to MKL, which takes twice as long on an AMD EPYC."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.shape = weight, x.shape
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # for a second derivative, which oneDNN does not have
            return gradient @ ctx.weight, None, None
        product = torch.ops.aten.mkldnn_linear_backward_input(ctx.shape, gradient.to_mkldnn(), ctx.weight)
        return product.to_dense(), None, None


def _is_plain_cpu_call(x: Tensor, weight: Tensor) -> bool:
    """Our own gradients leave out the weight's, and know nothing of autocast or torch.compile."""
    is_eager = not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    return x.is_cpu and not weight.requires_grad and is_eager


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_thin = x.requires_grad and is_at_an_end(x, torch.conv2d)
    is_plain = groups == 1 and _pair(dilation) == (1, 1) and not isinstance(padding, str)
    if is_thin and is_plain and _is_plain_cpu_call(x, weight):
        return _ThinConvolution.apply(x, weight, bias, _pair(stride), _pair(padding))
    return torch.conv2d(channels_last(x), weight, bias, stride, padding, dilation, groups)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    suits = _is_plain_cpu_call(x, weight) and x.dtype == torch.float32 and x.ndim == weight.ndim == 2
    if suits and len(x) * weight.numel() >= LARGE_PRODUCT and torch.backends.mkldnn.is_available():
        return _LargeProduct.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def max_pool(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> Tensor:
    """torch also finds where each maximum is, which takes half of its time and serves only the gradient."""
    is_halving = _pair(kernel_size) == _pair(stride or kernel_size) == (2, 2)
    is_plain = not rest and options.items() <= POOL_DEFAULTS.items()
    is_channels_last = input.ndim == 4 and input.stride(1) == 1
    if is_halving and is_plain and is_channels_last and input.is_cpu and not input.requires_grad:
        rows = torch.maximum(input[:, :, :-1:2], input[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
    return functional.max_pool2d(input, kernel_size, stride, *rest, **options)
