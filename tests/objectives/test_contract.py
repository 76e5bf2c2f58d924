"""What every built-in objective promises. A new one is found through the table."""

import copy
import json
from dataclasses import FrozenInstanceError

import pytest
import torch
from torch import nn

import ironmargin as im
from ironmargin.config.objective import objective_settings
from ironmargin.config.settings import nested, parse_config
from ironmargin.objectives import OBJECTIVES, make_objective
from tests.objectives.test_in_a_loop import state_of

THREAT = im.Linf(0.1)


@pytest.fixture(params=OBJECTIVES)
def objective(request):
    return OBJECTIVES[request.param](THREAT, attack_steps=2)


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    return model, torch.rand(12, 6), torch.arange(12) % 3


def test_it_is_exported_frozen_and_comes_back_from_its_settings(objective):
    assert getattr(im, type(objective).__name__) is type(objective) and type(objective).__name__ in im.__all__
    with pytest.raises(FrozenInstanceError):
        objective.attack_steps = 3
    settings = json.loads(json.dumps({**objective.trainer_defaults, **objective_settings(objective)}))
    assert make_objective(parse_config(nested(settings)).objective, THREAT) == objective
    assert objective.guarantee(10).guaranteed


def test_its_attack_stays_in_the_threat_and_leaves_the_model_alone(objective, problem):
    model, x, y = problem
    before = state_of(model)
    x_adv = objective.perturb(model, x, y)
    assert not x_adv.requires_grad
    assert THREAT.contains(x, x_adv).all() != isinstance(objective, im.GaussianNoise)  # noise has no limit
    assert objective.is_adversarial or torch.equal(x_adv, x)
    assert state_of(model) == before


def test_the_trainers_terms_are_its_terms_and_update_batch_norm_once(objective, problem):
    model, x, y = problem
    x_adv = objective.perturb(model, x, y)
    whole, short = objective.terms(copy.deepcopy(model), x, y, x_adv), objective.training_terms(model, x, y, x_adv)
    assert whole.clean.shape == whole.adversarial.shape == (12,) and whole.logits.shape == (12, 3)
    torch.testing.assert_close(short.total, whole.total)
    assert model[1].num_batches_tracked == 1


def test_descending_it_lowers_it(objective, problem):
    model, x, y = problem
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(objective(model, x, y, generator=torch.Generator().manual_seed(0)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
