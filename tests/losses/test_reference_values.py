"""Losses and gradients against values computed from the definitions at 50 digits."""

from functools import partial

import pytest
import torch

import ironmargin as im
from ironmargin import losses

PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])


def assert_matches(actual, expected, dtype, tolerance, record, absolute=0.0):
    actual, expected, limits = float(actual), float(expected), torch.finfo(dtype)
    if abs(expected) > limits.max:
        assert actual == expected * float("inf"), record
    else:
        assert actual == pytest.approx(expected, rel=tolerance, abs=max(absolute, limits.tiny)), record


def batch(record, dtype, key="logits"):
    return torch.tensor([record[key]], dtype=dtype), torch.tensor([record["label"]])


@PRECISIONS
def test_comp_sum_and_its_gradient(reference, dtype, tolerance):
    for record in reference["comp_sum"]:
        logits, y = batch(record, dtype)
        loss = losses.comp_sum(logits.requires_grad_(), y, tau=record["tau"])
        assert_matches(loss.detach(), record["loss"], dtype, tolerance, record)
        for actual, expected in zip(torch.autograd.grad(loss, logits)[0][0], record["gradient"], strict=True):
            assert_matches(actual, expected, dtype, tolerance, record)


@PRECISIONS
def test_max_sum_and_constrained_losses(reference, dtype, tolerance):
    families = {
        "max_loss": losses.max_loss,
        "sum_loss": losses.sum_loss,
        "constrained_loss_centred": losses.constrained_loss,
    }
    for record in reference["max_sum_constrained"]:
        for key, loss in families.items():
            value = loss(*batch(record, dtype), auxiliary=record["auxiliary"], rho=record["rho"])
            assert_matches(value, record[key], dtype, tolerance, record)


@PRECISIONS
def test_smooth_terms(reference, dtype, tolerance):
    threat = im.Linf(1, bounds=None)
    plain = {"nu": 1, "scores": "logits", "squared": False}
    objectives = [
        ("max_term", im.PSAL(threat, form="max", **plain)),
        ("sum_term_l2", im.PSAL(threat, **plain)),
        ("sum_term_l2", im.AdvCompSum(threat, **plain)),
        ("sum_term_l2_squared", im.PSAL(threat, nu=1, scores="logits")),
        ("sum_term_l2_squared", im.AdvCompSum(threat, nu=1, scores="logits")),
        ("constrained_term_l2_centred", im.PSAL(threat, form="constrained", **plain)),
    ]
    for record in reference["smooth_terms"]:
        clean, y = batch(record, dtype, "clean_logits")
        perturbed, _ = batch(record, dtype, "perturbed_logits")
        for key, objective in objectives:
            term = objective.terms(torch.nn.Identity(), clean, y, perturbed).adversarial
            assert_matches(term, record[key], dtype, tolerance, record)


@PRECISIONS
def test_adversarial_margin_losses(reference, dtype, tolerance):
    for record in reference["smooth_terms"]:
        points = torch.tensor([record["clean_logits"], record["perturbed_logits"]], dtype=dtype)
        y = torch.tensor([record["label"]] * 2)
        worst = losses.sum_loss(points, y, auxiliary="margin", reduction="none").max()
        assert_matches(worst, record["adversarial_sum_margin_loss_rho_1"], dtype, tolerance, record)
        for entry in record["adversarial_comp_sum_margin_loss_rho_1"]:
            outer, inner = partial(losses.phi_tau, tau=entry["tau"]), losses.auxiliary("margin")
            worst = losses.general_comp_sum(points, y, outer=outer, inner=inner, reduction="none").max()
            assert_matches(worst, entry["value"], dtype, tolerance, record)
