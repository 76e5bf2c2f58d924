from pathlib import Path

import pytest
import torch
from torch.nn.functional import one_hot

import ironmargin as im
from ironmargin.runtime.user_code import load
from tests.training.helpers import quick

FILE = Path(__file__).parents[2] / "examples" / "distillation.py"


@pytest.mark.parametrize(
    ("name", "plain"), [("Distillation", im.AdversarialTraining), ("SmoothDistillation", im.AdvCompSum)]
)
def test_it_is_the_plain_loss_on_the_teachers_labels_and_trains(name, plain, tmp_path):
    kind, threat = load(f"{FILE}:{name}", "objective"), im.Linf(0.1)
    model, teacher, x, y = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3), torch.rand(6, 4), torch.arange(6) % 3
    objective = kind(threat, share=0.7).with_state(teacher=teacher)
    x_adv, labels = objective.perturb(model, x, y), 0.7 * teacher(x).softmax(1).detach() + 0.3 * one_hot(y)
    expected = plain(threat).terms(model, x, labels, x_adv).total
    torch.testing.assert_close(objective.terms(model, x, y, x_adv).total, expected)

    first = quick(tmp_path / "teacher", {"training.epochs": 1})
    run = quick(tmp_path / "student", {"training.teacher": first.path}, objective=f"{FILE}:{name}")
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
