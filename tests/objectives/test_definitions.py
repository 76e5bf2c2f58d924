"""Each objective against its formula, its pointwise bound, and the supremum on a linear model."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ironmargin as im
from ironmargin import losses
from ironmargin.objectives import OBJECTIVES

FREE = im.Linf(1, bounds=None)


def terms(objective, h, h_adv, y):
    return objective.terms(nn.Identity(), h, y, h_adv)


@pytest.fixture
def scores():
    return *torch.randn(2, 7, 5, dtype=torch.float64), torch.randint(5, (7,))


def gaps(h, y):
    return h.gather(1, y[:, None]) - h


def test_adv_comp_sum_on_softmax_outputs(scores):
    h, h_adv, y = scores
    p, q = h.softmax(1), h_adv.softmax(1)
    found = terms(im.AdvCompSum(FREE, tau=0.4, rho=0.5, nu=3), *scores)
    torch.testing.assert_close(found.clean, ((-gaps(p, y) / 0.5).exp().sum(1) ** 0.6 - 1) / 0.6)
    torch.testing.assert_close(found.adversarial, 3 * (gaps(q, y) - gaps(p, y)).square().sum(1))
    torch.testing.assert_close(found.total, found.clean + found.adversarial)


@pytest.mark.parametrize("auxiliary", ["logistic", "exponential", "margin", losses.ramp(lambda u: 1 - u**2)])
@pytest.mark.parametrize(
    ("form", "loss"), [("sum", losses.sum_loss), ("max", losses.max_loss), ("constrained", losses.constrained_loss)]
)
def test_psal_clean_terms(scores, form, loss, auxiliary):
    h, _, y = scores
    found = terms(im.PSAL(FREE, form=form, auxiliary=auxiliary, rho=0.3), *scores)
    torch.testing.assert_close(found.clean, loss(h.softmax(1), y, auxiliary=auxiliary, rho=0.3, reduction="none"))


def test_the_defaults_are_those_that_the_studies_chose():
    comp_sum, psal = im.AdvCompSum(FREE), im.PSAL(FREE)
    assert (comp_sum.tau, comp_sum.rho, comp_sum.nu, comp_sum.scores, comp_sum.squared) == (
        0.4,
        0.5,
        1.5,
        "softmax",
        True,
    )
    assert (psal.auxiliary, psal.rho, psal.nu, psal.scores, psal.squared) == ("logistic", 0.5, 2, "softmax", True)


def test_one_logit_forms():
    h, h_adv, y = torch.tensor([2.0, -1.0]), torch.tensor([0.5, -3.0]), torch.tensor([1, 1])
    psal = terms(im.PSAL(FREE, form="binary", rho=1, nu=1, squared=False), h, h_adv, y)
    torch.testing.assert_close(psal.clean, F.softplus(-(h / 2).tanh()) / math.log(2))
    torch.testing.assert_close(psal.adversarial, (h / 2).tanh() - (h_adv / 2).tanh())
    trades = terms(im.TRADES(FREE, binary=True, beta=4), h, h_adv, y)
    torch.testing.assert_close(trades.total, F.softplus(-h) + F.softplus(-4 * h * h_adv))


def test_baselines(scores):
    h, h_adv, y = scores
    p, q, onehot = h.softmax(1), h_adv.softmax(1), F.one_hot(y, 5)
    kl = (p * (p / q).log()).sum(1)
    adversarial_ce = F.cross_entropy(h_adv, y, reduction="none")
    expected = {
        im.TRADES(FREE, beta=2): F.cross_entropy(h, y, reduction="none") + 2 * kl,
        im.AdversarialTraining(FREE): adversarial_ce,
        im.MART(FREE, beta=2): adversarial_ce - (1 - (q * (1 - onehot)).amax(1)).log() + 2 * kl * (1 - p[range(7), y]),
        im.SCORE(FREE, beta=3): (p - onehot).square().sum(1) + 3 * (q - p).square().sum(1),
        im.Standard(tau=2): 1 - p[range(7), y],
    }
    for objective, value in expected.items():
        found = terms(objective, *scores)
        torch.testing.assert_close(found.total, value)
        torch.testing.assert_close(found.logits, h)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_soft_labels_are_the_weighted_mean_at_one_point(scores, kind):
    h, h_adv, y = scores
    weights = F.one_hot(y, 5).double() * 0.8 + 0.04
    each = [terms(kind(FREE), h, h_adv, torch.full((7,), label)).total for label in range(5)]
    expected = (torch.stack(each, 1) * weights).sum(1)
    torch.testing.assert_close(terms(kind(FREE), h, h_adv, weights).total, expected)
    torch.testing.assert_close(terms(kind(FREE, label_smoothing=0.2), *scores).total, expected)


def test_gradients_flow_through_both_points(scores):
    h, h_adv, y = scores
    for objective in (im.AdvCompSum(FREE), im.PSAL(FREE, squared=False), im.TRADES(FREE), im.MART(FREE)):
        inputs = (h.requires_grad_(), h_adv.requires_grad_())
        assert torch.autograd.gradcheck(lambda a, b, objective=objective: terms(objective, a, b, y).total, inputs)


def test_the_cap_continues_the_loss_along_its_tangent():
    h = torch.tensor([[0.0, 19.0], [0.0, 25.0]], dtype=torch.float64, requires_grad=True)
    y = torch.zeros(2, dtype=torch.long)
    for objective in (im.Standard(tau=0), im.PSAL(FREE, auxiliary="exponential", rho=1, scores="logits")):
        clean = terms(objective, h, h.detach(), y).clean
        assert clean.tolist() == pytest.approx([math.exp(19), 6 * math.exp(20)], rel=1e-7)
        slopes = torch.autograd.grad(clean.sum(), h)[0][:, 1]
        assert slopes.tolist() == pytest.approx([math.exp(19), math.exp(20)], rel=1e-7)


@given(
    st.integers(0, 2**31),
    st.integers(2, 8),
    st.floats(0.05, 3),
    st.floats(0, 3),
    st.sampled_from(["logistic", "exponential", "margin"]),
    st.sampled_from(["logits", "softmax"]),
)
def test_smooth_losses_bound_the_adversarial_margin_losses(seed, n, rho, tau, auxiliary, kind):
    generator = torch.Generator().manual_seed(seed)
    h, noise = torch.randn(2, 200, n, dtype=torch.float64, generator=generator)
    h_adv, y = h + noise * torch.logspace(-2, 1, 200)[:, None], torch.randint(n, (200,), generator=generator)
    at_adv = h_adv.softmax(1) if kind == "softmax" else h_adv
    margin = {"auxiliary": "margin", "rho": rho, "reduction": "none"}
    options = {"rho": rho, "scores": kind, "squared": False}
    nu, summed = math.sqrt(n - 1) / rho, losses.sum_loss(at_adv, y, **margin)
    psal = partial(im.PSAL, FREE, auxiliary=auxiliary)
    for objective, bounded in [
        (psal(nu=nu, **options), summed),
        (psal(form="max", nu=1 / rho, **options), losses.max_loss(at_adv, y, **margin)),
        (psal(form="constrained", nu=nu, **options), losses.constrained_loss(at_adv, y, **margin)),
        (im.AdvCompSum(FREE, tau=tau, nu=nu, **options), losses.phi_tau(summed, tau=tau)),
        (psal(nu=2, rho=rho, scores=kind), summed - (n - 1) / (4 * 2 * rho**2)),
    ]:
        assert (terms(objective, h, h_adv, y).total >= bounded - 1e-9).all(), objective
    assert (summed >= losses.zero_one(at_adv, y, reduction="none")).all()


@pytest.mark.parametrize("rule", ["sign", "adam"])
@pytest.mark.parametrize(("p", "dual"), [(math.inf, 1), (2, 2), (1, math.inf), (3, 1.5)])
def test_the_maximiser_reaches_the_supremum_on_a_linear_model(rule, p, dual):
    model, x, y = nn.Linear(12, 1), torch.randn(16, 12), torch.randint(2, (16,))
    threat = im.Lp(0.3, p=p, bounds=None)
    reach = 0.3 * torch.linalg.vector_norm(model.weight.detach(), dual)
    worst = (2 * y - 1) * model(x).detach().squeeze(1) - reach
    attack = {"attack_rule": rule, "attack_steps": 20, "attack_step_size": 0.5}
    plain = {"nu": 1, "scores": "logits", "squared": False, **attack}
    for objective, supremum in [
        (im.AdvCompSum(threat, **plain), reach),
        (im.PSAL(threat, nu=1, scores="logits", **attack), reach**2),
        (im.PSAL(threat, form="binary", **plain), reach),
        (im.PSAL(threat, form="constrained", **plain), reach / 2),
        (im.AdversarialTraining(threat, **attack), F.softplus(-worst)),
        (im.AdversarialTraining(threat, loss=partial(losses.comp_sum, tau=0), **attack), (-worst).exp()),
        (im.AdversarialTraining(threat, loss=losses.zero_one, attack_maximises="margin", **attack), worst <= 0),
    ]:
        found = objective.terms(model, x, y, objective.perturb(model, x, y)).adversarial
        torch.testing.assert_close(found, supremum.float().expand(16), rtol=1e-3, atol=0, msg=repr(objective))


def test_the_default_attack_reaches_the_supremum_within_bounds():
    model, x, y = nn.Linear(12, 2), torch.rand(16, 12), torch.zeros(16, dtype=torch.long)
    worst = (x + 0.3 * (model.weight[1] - model.weight[0]).sign()).clamp(0, 1)
    for steps in (2, 10):
        torch.testing.assert_close(im.AdversarialTraining(im.Linf(0.3), attack_steps=steps).perturb(model, x, y), worst)


def test_adam_steps_are_adams():
    model, x, y = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)), torch.rand(4, 6), torch.arange(4) % 3
    threat = im.Linf(8 / 255)
    point = x.clone().requires_grad_()
    adam = torch.optim.Adam([point], eps=1e-9, maximize=True)
    for rate in [0.1] * 5 + [0.01] * 5:
        adam.param_groups[0]["lr"] = rate
        (point.grad,) = torch.autograd.grad(F.cross_entropy(model(point), y, reduction="sum"), point)
        adam.step()
        point.data = threat.project(x, point.data)
    torch.testing.assert_close(im.AdversarialTraining(threat, attack_rule="adam").perturb(model, x, y, init=x), point)


def test_the_guided_start_climbs_the_cross_entropy():
    model, x, y = nn.Linear(6, 3), torch.rand(4, 6), torch.arange(4) % 3
    guided = im.PSAL(im.Linf(0.1), attack_steps=1, attack_maximises="guided").perturb(model, x, y, init=x)
    assert torch.equal(guided, im.AdversarialTraining(im.Linf(0.1), attack_steps=1).perturb(model, x, y, init=x))
    assert not torch.equal(guided, x)
