"""What the trainer chooses from the data and the starting weights."""

import pytest
import torch
from torch import nn

import ironmargin as im
from ironmargin.config.settings import nested, parse_config, read_config
from ironmargin.preparing.run_plan import make_plan
from tests.training.helpers import assert_same_weights, quick


def planned(settings=None, *, examples=200, shape=(5,), classes=4, module=None, labels=None, recipe=None):
    x, y = torch.rand(examples, *shape), torch.arange(examples) % classes if labels is None else labels
    given = {"data": "python", "threat.eps": 0.03, "validation.examples": 0} | ({"model": "python"} if module else {})
    config = parse_config(read_config(recipe, nested(given | (settings or {}))))
    return make_plan(config, given={"train": (x, y), "test": (x[:classes], y[:classes])}, module=module)


@pytest.mark.parametrize("settings", [{}, {"objective.attack_steps": 3}])
def test_a_small_set_gets_the_bounded_loss_and_is_told_why(settings):
    plan = planned(settings)
    assert (type(plan.objective), plan.objective.tau, plan.objective.label_smoothing) == (im.SupCompSum, 1.5, 0)
    assert plan.objective.attack_steps == settings.get("objective.attack_steps", 5)
    assert any("wrong labels" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("settings", "data", "smoothing"),
    [
        ({"objective": "pgd-at"}, {}, 0),
        ({"objective.label_smoothing": 0.1}, {}, 0.1),
        ({}, {"examples": 5000}, 0.2),
        ({}, {"classes": 11}, 0.2),
        ({}, {"shape": (3, 24, 24)}, 0.2),
        ({}, {"labels": (torch.arange(200) < 20).long()}, 0.2),
        ({"threat.eps": None, "threat.spec": "patch:2"}, {"shape": (1, 8, 8)}, 0.2),
    ],
)
def test_anything_else_gets_pgd_training(settings, data, smoothing):
    plan = planned(settings, **data)
    assert (type(plan.objective), plan.objective.label_smoothing) == (im.AdversarialTraining, smoothing)
    assert not any("wrong labels" in note for note in plan.notes)


def test_the_chosen_objective_is_recorded_and_resumes(tmp_path):
    run = quick(tmp_path / "chosen")
    assert quick(tmp_path / "chosen", resume=True).config == run.config
    quick(tmp_path / "named", {"objective.name": "sup-comp-sum", "objective.tau": 1.5})
    assert_same_weights(tmp_path / "chosen", tmp_path / "named")


def test_a_few_thousand_photographs_get_their_settings_unless_the_network_is_another():
    photographs = {"examples": 1200, "shape": (3, 24, 24)}
    tuned, other = (planned(settings, **photographs) for settings in ({"training.batch_size": 50}, {"model": "cnn"}))
    assert (tuned.config.model.spec, tuned.objective.attack_steps) == ("rescnn", 2)
    training = tuned.config.training
    assert (training.optimizer, training.epochs, training.batch_size, training.augment) == ("muon", 64, 50, ("crop",))
    for plan in (other, *(planned({key: 0.1}, **photographs) for key in ("training.lr", "training.weight_decay"))):
        assert (plan.config.model.spec, plan.config.training.optimizer, plan.objective.attack_steps) == (
            "cnn",
            "sgd",
            5,
        )


@pytest.mark.parametrize(("size", "rate"), [(0.03, 0.0012), (0.25, 0.01)])
def test_the_rate_of_fine_tuning_follows_the_size_of_the_weights(size, rate):
    module = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 4))
    for layer in module[:2]:
        nn.init.constant_(layer.weight, size)
    settings = {"training.augment": []}
    assert planned(settings, module=module, recipe="finetune").config.training.lr == rate
    assert planned(settings | {"training.lr": 0.5}, module=module, recipe="finetune").config.training.lr == 0.5
    assert (
        planned(settings | {"training.optimizer": "sgd"}, module=module, recipe="finetune").config.training.lr == 0.01
    )


def test_weights_from_before_the_attack_are_never_chosen(tmp_path):
    run = quick(tmp_path, {"training.epochs": 3, "training.radius_delay": 0.7, "threat.eps": 0.9})
    assert [epoch["best"] for epoch in run.metrics] == [False, False, True]


@pytest.mark.filterwarnings("error::ironmargin.IronmarginWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"objective.attack_step_size": [1, 1]},
        {"objective.name": "trades", "threat.spec": "l1:2"},
        {"objective.name": "certified"},
        {"objective.name": "gaussian-noise", "threat.spec": "l2:0.2"},
        {"threat.spec": ["patch:2", "spatial:10,1", "linf:0.1"]},
    ],
    ids=str,
)
def test_a_delayed_attack_starts_late_and_reaches_its_radius(tmp_path, settings):
    late = {"training.epochs": 4, "training.radius_delay": 0.5, "training.radius_ramp": 1, "validation.examples": 0}
    run = quick(tmp_path, settings | late)
    assert [epoch["attack_steps"] for epoch in run.metrics] == [0, 0, 2, 2]
    assert [epoch["eps"] / run.threat.eps for epoch in run.metrics] == pytest.approx([0, 0, 0.5, 1])
