"""The quicker operators give torch's own answers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ironmargin.frozen import operators
from ironmargin.frozen.form import fast_form
from ironmargin.runtime.guards import attacking
from tests.attacks.helpers import operators_run


@pytest.mark.parametrize("size", [(6, 6), (7, 5), (2, 3)])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((2,), {}),
        (((2, 2), 2), {"padding": 0, "ceil_mode": False}),
        ((2, 1), {}),
        ((2, 2, 1), {}),
        (((2, 1),), {}),
        ((2,), {"padding": [1, 1]}),
        ((2,), {"ceil_mode": True}),
    ],
)
def test_pooling_is_exact(size, arguments, options):
    x = operators.channels_last(torch.randn(3, 4, *size, generator=torch.Generator().manual_seed(0)))
    x[0, 0, 0, 0] = torch.nan
    ours, theirs = (pool(x, *arguments, **options) for pool in (operators.max_pool, functional.max_pool2d))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_large_product_has_the_same_first_and_second_derivatives(has_bias, is_transposed):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(64, 400), torch.randn(300, 400) / 20, torch.randn(300) if has_bias else None
    if is_transposed:
        x, weight = x.T.contiguous().T, weight.T.contiguous().T
    x.requires_grad_()

    def answers(linear):
        output = linear(x, weight, bias)
        first = torch.autograd.grad(output.sum(), x, retain_graph=True)
        (gradient,) = torch.autograd.grad(output.tanh().sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(answers(operators.multiply), answers(functional.linear), atol=1e-4, rtol=1e-4)


def test_the_fast_form_uses_them():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(392, 300), nn.Linear(300, 3))
    x = torch.rand(64, 1, 16, 16)
    with attacking(model), torch.no_grad():
        fast = fast_form(model)
        torch.testing.assert_close(fast(x), model(x))
        names = operators_run(lambda: fast(x))
    assert "aten::max_pool2d_with_indices" not in names
    assert ("mkldnn::_linear_pointwise" in names) == torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_gelu_has_torchs_values_gradient_and_layout(approximate, layout):
    x = torch.randn(3, 4, 5, 6).contiguous(memory_format=layout).requires_grad_()
    ours, theirs = (gelu(x, approximate=approximate) for gelu in (operators.gelu, functional.gelu))
    torch.testing.assert_close(ours, theirs, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (ours, theirs)))
