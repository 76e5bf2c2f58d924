import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import ironmargin as im
from ironmargin import theory

FREE = im.Linf(1, bounds=None)
INNER = {im.SupMargin: lambda t: min(max(1 - t, 0), 1), im.SupCompSum: lambda t: math.exp(-t)}


def by_definition(kind, h, y, *, tau, rho):
    total = sum(INNER[kind]((h[y] - score) / rho) for j, score in enumerate(h) if j != y)
    return math.log(1 + total) if tau == 1 else ((1 + total) ** (1 - tau) - 1) / (1 - tau)


@pytest.mark.parametrize("kind", INNER)
@pytest.mark.parametrize("tau", [0, 0.4, 1, 2])
@pytest.mark.parametrize("scores", ["logits", "softmax"])
def test_values_and_gradients_are_the_definitions(kind, tau, scores):
    logits, y = torch.randn(9, 5, dtype=torch.float64), torch.randint(5, (9,))
    objective = kind(FREE, tau=tau, rho=0.7, scores=scores)

    def total(at):
        return objective.terms(nn.Identity(), torch.zeros_like(at), y, at).total

    h = logits.softmax(1) if scores == "softmax" else logits
    expected = [by_definition(kind, *each, tau=tau, rho=0.7) for each in zip(h.tolist(), y.tolist(), strict=True)]
    assert total(logits).tolist() == pytest.approx(expected)
    assert torch.autograd.gradcheck(total, logits.requires_grad_(), fast_mode=True)


def test_the_margin_loss_matches_the_reference(reference):
    for record in reference["smooth_terms"]:
        ball = torch.tensor([record["clean_logits"], record["perturbed_logits"]], dtype=torch.float64)
        y = torch.full((2,), record["label"])
        for entry in record["adversarial_comp_sum_margin_loss_rho_1"]:
            worst = im.SupMargin(FREE, tau=entry["tau"]).terms(nn.Identity(), ball, y, ball).total.max()
            assert worst.item() == pytest.approx(float(entry["value"]))


def test_the_default_comp_sum_is_pgd_training():
    model, x, y = nn.Linear(4, 3), torch.rand(8, 4), torch.randint(3, (8,))
    kinds = (im.SupCompSum, im.AdversarialTraining)
    torch.testing.assert_close(*(kind(FREE)(model, x, y, generator=torch.Generator().manual_seed(0)) for kind in kinds))


@pytest.mark.parametrize("kind", INNER)
def test_the_attack_finds_a_linear_models_exact_supremum_also_from_where_the_loss_is_flat(kind):
    model, x, y = nn.Linear(20, 2).double(), torch.randn(200, 20, dtype=torch.float64), torch.randint(2, (200,))
    objective = kind(im.Linf(0.2, bounds=None), tau=0.4, rho=0.3)
    linear = {"weight": model.weight.detach().numpy(), "bias": model.bias.detach().numpy(), "p": np.inf}
    clean, worst = (theory.linear_margins(**linear, x=x.numpy(), y=y.numpy(), eps=eps) for eps in (0, 0.2))
    assert ((clean > 0.5) & (worst < 0.3)).sum() > 10
    found = objective.terms(model, x, y, objective.perturb(model, x, y)).total
    assert found.tolist() == pytest.approx([by_definition(kind, [m, 0], 0, tau=0.4, rho=0.3) for m in worst])


@pytest.mark.parametrize("kind", INNER)
@pytest.mark.parametrize("option", [{"tau": -1}, {"rho": 0}, {"scores": "probits"}])
def test_bad_options_are_refused(kind, option):
    with pytest.raises(im.InputError, match=next(iter(option))):
        kind(FREE, **option)


@pytest.mark.slow
def test_they_train_by_name_and_the_margin_loss_improves_a_trained_model(cli, tmp_path):
    def train(name, *options):
        shared = ["--data", "digits", "--model", "linear", "--eps", "2/16", "--set", "evaluation.split=none"]
        printed = cli("train", *shared, "--epochs", 5, "--objective", name, *options, "--out", tmp_path / name)
        assert printed.code == 0, printed.err
        return json.loads(cli("theory", tmp_path / name, "--sample", 200, "--json").out)

    ordinary, convex = train("standard"), train("sup-comp-sum", "--set", "objective.tau=1.5")
    tuned = train("sup-margin", "--weights", tmp_path / "standard", "--set", "training.lr=0.02")
    assert (convex["guarantee"]["theorem"], convex["guarantee"]["consistent"]) == ("Comp-sum Corollary 1", False)
    assert (tuned["guarantee"]["theorem"], tuned["guarantee"]["consistent"]) == ("Comp-sum Theorem 6", True)
    for found in (convex["measured"], tuned["measured"]):
        assert found["adversarial_error"] < ordinary["measured"]["adversarial_error"] - 0.03
        assert found["adversarial_error"] < found["scaled_loss"]
