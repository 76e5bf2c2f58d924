"""Training under a threat that `--threat` names, or that is not a norm ball."""

import json
import shlex
from pathlib import Path

import pytest

import ironmargin as im
from ironmargin.config.settings import parse_config, read_config
from ironmargin.objectives import OBJECTIVES
from ironmargin.runtime.user_code import load
from tests.compare.helpers import TINY, read
from tests.training.helpers import assert_same_weights, quick
from tests.training.test_own_objective import EXAMPLES, FLAGS

# It has no projection, so it is searched by random draws.
SOURCE = """
import torch
import ironmargin as im

class Dim(im.Threat):
    def sample(self, x, *, generator=None):
        return x * (1 - self.eps * torch.rand(len(x), 1, 1, 1, generator=generator))

    def contains(self, x, x_adv):
        factor = x_adv.sum((1, 2, 3), keepdim=True) / x.sum((1, 2, 3), keepdim=True)
        return torch.isclose(x_adv, x * factor.clamp(1 - self.eps, 1), atol=1e-5).flatten(1).all(1)

open("ran", "w").close()
"""

FOR_BALLS = ("certified", "gaussian-noise")  # each serves a proof that is about a ball


@pytest.fixture(autouse=True)
def _beside_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text(SOURCE)


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        ({"threat": "L2:1/2"}, {}, {"norm": "l2", "eps": 0.5}),
        ({"threat": {"norm": "linf", "eps": 0.1}}, {"threat": "l1:3"}, {"norm": "l1", "eps": 3}),
        ({"threat": {"norm": "linf", "eps": 0.1}}, {"threat": "a/my.py:Dim"}, {"spec": ("my.py:Dim",)}),
        ({"threat.eps": 0.1}, {"threat": "my.py:Dim"}, {"spec": ("my.py:Dim",), "eps": 0.1}),
        ({"threat.eps": 0.1}, {"threat": "patch:5"}, {"spec": ("patch:5",)}),
        ({"threat": {"spec": "my.py:Dim", "eps": 0.5}}, {"threat.norm": "l2"}, {"norm": "l2"}),
    ],
)
def test_a_size_is_never_carried_over_to_another_kind_of_threat(base, changes, expected):
    assert parse_config(read_config(base, changes)).threat.model_dump(exclude_defaults=True) == expected


@pytest.mark.slow
def test_a_ball_is_the_same_by_either_flag(cli):
    assert cli("train", *FLAGS, "--threat", "l2:0.3", "--out", "first").code == 0
    assert cli("train", *FLAGS, "--norm", "l2", "--eps", "0.3", "--out", "second").code == 0
    assert_same_weights(Path("first"), Path("second"))
    assert cli("train", "--resume", "second", "--threat", "l2:3/10").code == 0
    for conflict in (["--eps", "0.1"], ["--norm", "l1"]):
        assert cli("train", *FLAGS, "--threat", "l2:0.3", *conflict).code == 2


def test_a_run_under_a_users_threat_needs_it_named_again(cli):
    named = ["--threat", "my.py:Dim"]
    scored = ["--set", "evaluation.split=test", "--set", "evaluation.limit=10", "--set", "evaluation.radii=none"]
    trained = cli("train", *FLAGS, *scored, *named, "--eps", "0.5", "--out", "run", "--json")
    assert trained.code == 0, trained.err
    again = json.loads(cli("evaluate", "run", *named, "--limit", 10, "--json").out)
    assert again["threat"] == json.loads(trained.out)["threat"] and again["threat"]["eps"] == 0.5
    assert json.loads(cli(*again["command"][1:], "--json").out)["threat"] == again["threat"]
    assert cli("train", "--resume", "run", *named).code == 0

    Path("ran").unlink()
    Path("my.py").write_text(SOURCE + "# changed\n")
    for command in ("evaluate run", "train --resume run", "train run/config.yaml"):
        refused = cli(*shlex.split(command))
        assert (refused.code, "--threat my.py:Dim" in refused.err) == (2, True)
    assert cli("report", "run").code == 0 and "--threat my.py:Dim" in Path("run/report.html").read_text()
    other = cli("evaluate", "run", "--threat", "linf:0.1", "--limit", 5, "--protocol", "pgd40", "--json")
    assert json.loads(other.out)["threat"] == im.Linf(0.1).to_dict()
    assert not Path("ran").exists()
    assert "source file or its settings have changed" in cli("train", "--resume", "run", *named).err


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name not in FOR_BALLS])
@pytest.mark.slow
def test_any_objective_trains_under_it(name):
    threat, seen = load("my.py:Dim", "threat")(0.5), []

    class Watched(OBJECTIVES[name]):
        def training_terms(self, model, x, y, x_adv):
            seen.append(bool(threat.contains(x, x_adv).all()) and bool((x_adv != x).any()) == self.is_adversarial)
            return super().training_terms(model, x, y, x_adv)

    run = quick("run", {"validation.examples": 0, "training.epochs": 1}, objective=Watched, threat=threat)
    assert seen and all(seen)
    x, y = run.split("test")
    assert (run.model(x).argmax(1) == y).float().mean() > 0.3


@pytest.mark.slow
def test_a_comparison_under_it(cli):
    named = ["--threat", "my.py:Dim"]
    command = [*TINY, *named, "--eps", "0.5", "--objectives", "trades", "--seeds", 1, "--out", "study"]
    assert cli("compare", *command).code == 0
    assert read(Path("study"))["setting"]["threat"] == "dim 0.5"
    assert cli("compare", "study").code == 2
    assert "0 to do" in cli("compare", "study", *named, "--dry-run").out


@pytest.mark.slow
def test_training_under_the_brightness_example_withstands_it(cli):
    def robust_accuracy(objective):
        threat = ["--threat", f"{EXAMPLES}/brightness.py:Brightness", "--eps", "0.6"]
        short = ["--model", "mlp", "--epochs", 5, "--set", "validation.examples=0", "--set", "evaluation.split=none"]
        assert cli("train", "--data", "digits", *short, *threat, "--objective", objective, "--out", objective).code == 0
        result = cli("evaluate", objective, *threat[:2], "--limit", 100, "--protocol", "pgd40", "--json")
        return json.loads(result.out)["robust_accuracy"]

    assert robust_accuracy("pgd-at") > robust_accuracy("standard") + 0.3


@pytest.mark.parametrize("name", FOR_BALLS)
def test_an_objective_for_balls_refuses_it(name):
    with pytest.raises(im.InputError, match="ball"):
        quick("run", objective=name, threat=load("my.py:Dim", "threat")(0.5))
