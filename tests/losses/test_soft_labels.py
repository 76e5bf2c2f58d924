"""Class probabilities give the weighted mean over labels, at a cost that is linear in the classes where it can be."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import ironmargin as im
from ironmargin import losses
from ironmargin.losses import soft_labels

THREAT = im.Linf(0.1)
LINEAR = [
    im.Standard(tau=0.3),
    im.Standard(tau=2),
    im.TRADES(THREAT),
    im.MART(THREAT),
    im.SCORE(THREAT),
    im.SupCompSum(THREAT, tau=0.5),
    im.AdvCompSum(THREAT),
    im.AdvCompSum(THREAT, scores="logits", squared=False, rho=0.05),
    im.PSAL(THREAT, form="max"),
    im.PSAL(THREAT, form="max", squared=False),
    im.PSAL(THREAT, form="constrained"),
    im.PSAL(THREAT, form="constrained", scores="logits", squared=False),
    im.AdversarialTraining(THREAT),
    im.AdversarialTraining(THREAT, attack_maximises="margin"),
    *(
        im.AdversarialTraining(THREAT, loss=loss)
        for loss in (
            functional.cross_entropy,
            partial(losses.comp_sum, tau=0.5),
            losses.max_loss,
            losses.constrained_loss,
        )
    ),
]
PAIRWISE = [im.PSAL(THREAT), im.SupMargin(THREAT), im.AdversarialTraining(THREAT, loss=losses.sum_loss)]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def mixed(batch, n):
    first, second = functional.one_hot(torch.randint(n, (2, batch)), n).double()
    return first.lerp(second, 0.3)


@pytest.mark.parametrize("objective", LINEAR + PAIRWISE, ids=str)
@pytest.mark.parametrize("n", [2, 40])
def test_values_and_gradients_are_the_weighted_mean_over_labels(objective, n, monkeypatch):
    monkeypatch.setattr(soft_labels, "_SCORES_AT_ONCE", 2000)
    model, (x, x_adv) = torch.nn.Linear(5, n).double(), 3 * torch.randn(2, 4, 5).double()
    x_adv[0] = x[0]
    each = torch.stack([objective.terms(model, x, torch.full((4,), j), x_adv).total for j in range(n)], 1)
    for y in (mixed(4, n), torch.randn(4, n).double().softmax(1)):
        actual, wanted = objective.terms(model, x, y, x_adv).total, (each * y).sum(1)
        torch.testing.assert_close(actual, wanted)
        grads = [torch.autograd.grad(loss.sum(), model.weight, retain_graph=True) for loss in (actual, wanted)]
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("objective", LINEAR + PAIRWISE, ids=str)
def test_ten_thousand_classes_need_no_table_of_pairs(objective):
    y = mixed(4, 10_000).float()
    with LargestTensor() as largest:
        labels = y if objective in PAIRWISE else 0.9 * y + 0.1 / 10_000
        objective(torch.nn.Linear(3, 10_000), torch.rand(4, 3), labels).backward()
    assert largest.size <= 2 * y.numel()


def test_a_pairwise_loss_under_smoothing_says_why_it_is_slow_and_keeps_its_memory_bounded(monkeypatch):
    monkeypatch.setattr(soft_labels, "_SCORES_AT_ONCE", 100_000)
    logits = torch.randn(2, 1000, requires_grad=True)
    with LargestTensor() as largest, pytest.warns(im.IronmarginWarning, match="label smoothing"):
        losses.sum_loss(logits, torch.full((2, 1000), 0.001)).backward()
    assert largest.size <= 100_000


def test_a_subclass_that_overrides_a_loss_still_gets_class_indices():
    class Mine(im.PSAL):
        def adversarial_loss(self, logits, adversarial_logits, y):
            assert y.dtype == torch.int64
            return super().adversarial_loss(logits, adversarial_logits, y)

    model, x, y = torch.nn.Linear(3, 4), torch.rand(5, 3), torch.arange(5) % 4
    mine, theirs = (
        kind(THREAT, label_smoothing=0.1)(model, x, y, generator=torch.Generator().manual_seed(0))
        for kind in (Mine, im.PSAL)
    )
    torch.testing.assert_close(mine, theirs)
