"""Objectives that see more than logits."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import ironmargin as im
from ironmargin.objectives import OBJECTIVES
from ironmargin.theory.statement import UNKNOWN

THREAT = im.Linf(0.1, bounds=None)


@pytest.fixture
def batch():
    return torch.rand(3, 6), torch.arange(3)  # as many examples as classes


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def with_term(term, **declared):
    hooks = {
        "clean_term": lambda self, context: cross_entropy(context.clean.logits, context.y, reduction="none"),
        "adversarial_term": lambda self, context: term(context),
    }
    return type("Mine", (im.Objective,), hooks | declared)(THREAT)


def test_the_attack_climbs_a_term_of_the_inputs(batch):
    x, y = batch
    objective = with_term(lambda context: context.progress * (context.x_adv - context.x).sum(1))
    torch.testing.assert_close(objective.perturb(network(), x, y), x + 0.1)
    terms = objective.with_state(progress=0.5).terms(network(), x, y, x + 0.1)
    torch.testing.assert_close(terms.adversarial, torch.full((3,), 0.3))


def test_features_are_the_last_layers_input_and_other_outputs_are_kept(batch):
    def distance(context):
        assert context.clean.output["extra"] == "kept"
        return (context.adversarial.features - context.clean.features).square().sum(1)

    model, (x, y) = network().eval(), batch
    model.register_forward_hook(lambda module, inputs, logits: {"logits": logits, "extra": "kept"})
    objective = with_term(distance, uses_features=True)
    x_adv = objective.perturb(model, x, y)
    found = objective.terms(model, x, y, x_adv).adversarial
    torch.testing.assert_close(found, (model[:3](x_adv) - model[:3](x)).square().sum(1))
    assert (found > objective.terms(model, x, y, THREAT.sample(x)).adversarial).all()
    assert not model[3]._forward_pre_hooks
    with pytest.raises(im.InputError, match="uses_features = True"):
        with_term(distance)(model, x, y)


@pytest.mark.parametrize("role", ["teacher", "average"])
def test_a_second_model_is_frozen_and_runs_once_in_an_attack(role, batch):
    def distance(context):
        return (context.adversarial.logits - getattr(context, role)(context.x).logits).square().sum(1)

    model, other, calls, (x, y) = network().eval(), network(), [], batch
    twin = copy.deepcopy(other).eval()
    other.register_forward_hook(lambda *_: calls.append(1))
    objective = with_term(distance).with_state(**{role: other}).with_state(progress=0.1)
    x_adv = objective.perturb(model, x, y)
    assert len(calls) == 1
    terms = objective.terms(model, x, y, x_adv)
    torch.testing.assert_close(terms.adversarial, (model(x_adv) - twin(x)).square().sum(1))
    terms.total.mean().backward()
    assert other.training and all(weight.grad is None and weight.requires_grad for weight in other.parameters())
    torch.testing.assert_close(other.state_dict(), twin.state_dict())
    with pytest.raises(im.InputError, match=rf"with_state\({role}="):
        with_term(distance)(model, x, y)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_a_mask_travels_with_its_example_unperturbed(kind, batch):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            assert torch.equal(mask, kept) and not mask.requires_grad
            return super().forward(x * mask)

    (x, y), kept, model = batch, torch.rand(3, 6) > 0.5, Masked(6, 3)
    objective = kind(THREAT, attack_steps=2)
    x_adv = objective.perturb(model, (x, kept), y)
    assert THREAT.contains(x, x_adv).all() or kind is im.GaussianNoise  # noise has no limit
    torch.testing.assert_close(objective.terms(model, (x, kept), y, x_adv).logits, model(x, kept))
    with torch.inference_mode():
        assert objective(model, [x, kept.clone()], y).isfinite()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("hook", ["clean_loss", "adversarial_loss", "attack_score", "clean_term", "adversarial_term"])
@pytest.mark.parametrize(("wrong", "shape"), [(torch.mean, r"\[\]"), (torch.square, r"\[\d, 3\]")])
def test_a_result_of_the_wrong_shape_is_refused(hook, wrong, shape, smoothing, batch):
    def result(self, first, *rest):
        return wrong(first.adversarial.logits if "term" in hook else [first, *rest][-2])

    objective = type("Mine", (im.TRADES,), {hook: result})(THREAT, label_smoothing=smoothing)
    with pytest.raises(im.InputError, match=rf"Mine\.{hook} must return one value.*not the shape {shape}"):
        objective(network(), *batch)


def test_a_missing_term_is_named():
    class Half(im.Objective):
        def clean_loss(self, logits, y):
            return cross_entropy(logits, y, reduction="none")

    with pytest.raises(im.InputError, match="Half has no adversarial_loss"):
        Half(THREAT)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_a_subclass_inherits_no_theorem(kind):
    @dataclass(frozen=True)
    class Mine(kind):
        pass

    assert kind(THREAT).guarantee(10) != UNKNOWN
    assert Mine(THREAT).guarantee(10) == UNKNOWN
