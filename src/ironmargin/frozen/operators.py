"""Quicker forms of torch's operators, for weights that stand still and inputs whose gradient is all that is wanted."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ironmargin.frozen.survey import Norm, is_halving
from ironmargin.runtime.devices import has_bfloat16

LARGE_PRODUCT = 2_000_000  # multiply-adds, below which setting up oneDNN costs what it saves


def channels_last(x: Tensor) -> Tensor:
    if x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last):
        return x
    # Unlike contiguous(memory_format=...), this also marks a one-channel image as channels-last.
    batch, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).flatten().view(batch, height, width, channels).permute(0, 3, 1, 2)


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
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # for a second derivative, which oneDNN does not have
            return gradient @ ctx.weight, None, None
        return _product(gradient, ctx.weight.T, None), None, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Our own calls of it leave out the weight's gradient, and know nothing of autocast or torch.compile."""
    if (
        not x.is_cpu
        or weight.requires_grad
        or torch.compiler.is_compiling()
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return dtype == weight.dtype and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16(x.device)))


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    suits = suits_onednn(x, weight) and weight.dtype == torch.float32 and x.ndim == weight.ndim == 2
    if suits and len(x) * weight.numel() >= LARGE_PRODUCT and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return _LargeProduct.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """torch gives only a contiguous tensor to oneDNN, whose GELU takes about half as long as its own."""
    if x.is_cpu and x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        return functional.gelu(x.permute(0, 2, 3, 1), approximate=approximate).permute(0, 3, 1, 2)
    return functional.gelu(x, approximate=approximate)


def max_pool(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """torch also finds where each maximum is, which takes half of its time and serves only the gradient."""
    is_channels_last = input.ndim == 4 and input.stride(1) == 1
    if is_halving(input, *arguments, **options) and is_channels_last and input.is_cpu and not input.requires_grad:
        rows = torch.maximum(input[:, :, :-1:2], input[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
    return functional.max_pool2d(input, *arguments, **options)
