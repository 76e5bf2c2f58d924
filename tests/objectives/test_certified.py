import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ironmargin as im
from ironmargin.models.provable import provable

THREAT = im.Linf(0.05)


def by_hand(model, x, y):
    """Interval bounds on h_y − h_j for Linear, BatchNorm, ReLU, Linear, with the clean batch's statistics."""
    first, norm, _, last = model
    lower, upper = (x - 0.05).clamp(0, 1), (x + 0.05).clamp(0, 1)
    scale = norm.weight / (first(x).var(0, correction=0) + norm.eps).sqrt()
    centre = (first((lower + upper) / 2) - first(x).mean(0)) * scale + norm.bias
    radius = (upper - lower) / 2 @ first.weight.abs().T * scale.abs()
    lower, upper = (centre - radius).relu()[:, None], (centre + radius).relu()[:, None]
    rows = last.weight[y, None] - last.weight
    return torch.where(rows > 0, rows * lower, rows * upper).sum(2) + last.bias[y, None] - last.bias


@pytest.mark.parametrize("form", ["interval", "smooth", "mtl-ibp"])
def test_each_form_and_its_gradient_follow_the_formula(form):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 3)).double()
    x, y = torch.rand(6, 5).double(), torch.randint(3, (6,))
    found = im.Certified(THREAT, form=form, tau=1.5, rho=2, nu=0.3, alpha=0.25).terms(model, x, y, x).total
    assert model[1].num_batches_tracked == 1

    def loss(logits):
        return im.losses.comp_sum(logits / 2, y, tau=1.5, reduction="none")

    logits, bounds = model(x), by_hand(model, x, y)
    expected = {
        "interval": loss(-bounds),
        "smooth": loss(logits) + 0.3 * (logits.gather(1, y[:, None]) - logits - bounds).norm(dim=1),
        "mtl-ibp": 0.75 * loss(logits) + 0.25 * loss(-bounds),
    }[form]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), list(model.parameters())) for each in (found, expected))
    )


@pytest.mark.parametrize("threat", [THREAT, im.L2(0.3), im.L1(0.6)])
@pytest.mark.parametrize("shape", [(6,), (1, 8, 8), (2, 9, 12), (1, 1, 5)])
def test_the_loss_is_at_least_an_attacks_and_has_finite_gradients(threat, shape):
    model, x, y = provable(shape, 3).eval(), torch.rand(4, *shape), torch.randint(3, (4,))
    attacked = F.cross_entropy(model(im.AdversarialTraining(threat).perturb(model, x, y)), y, reduction="none")
    bounded = im.Certified(threat).terms(model, x, y, x).total
    assert (bounded >= attacked).all()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(bounded.sum(), list(model.parameters())))


def test_dropout_and_autocast_leave_the_bounds_exact_at_radius_zero():
    model = nn.Sequential(nn.Linear(5, 16), nn.Dropout(0.5), nn.GELU(), nn.Linear(16, 3))
    x, y = torch.rand(6, 5), torch.randint(3, (6,))
    with torch.autocast("cpu", torch.bfloat16):
        terms = im.Certified(im.Linf(0)).terms(model, x, y, x)
    torch.testing.assert_close(terms.total, F.cross_entropy(terms.logits, y, reduction="none"))


def test_a_users_own_loop_makes_a_model_provable():
    x = torch.rand(64, 4)
    y = (x[:, 0] > 0.5).long()
    x[:, 0] = 0.25 + 0.5 * y
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        im.Certified(im.Linf(0.2))(model, x, y).backward()
        optimizer.step()
    proofs = [im.certify(each, (x, y), im.Linf(0.2), method="interval", progress=False) for each in (before, model)]
    assert proofs[0].certified_accuracy < 0.6 and proofs[1].certified_accuracy == 1
