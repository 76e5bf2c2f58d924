"""Threats that are no norm ball, and what every built-in threat promises."""

import json
from dataclasses import dataclass

import pytest
import torch

import ironmargin as im
from ironmargin.threats import THREATS, parse_threat, threat_from_dict
from tests.threats.helpers import Dropped, Shift

FILE = """
from dataclasses import dataclass
import ironmargin as im

@dataclass(frozen=True)
class Mine(im.Linf):
    eps: float = 0.25

class Sized(im.L2):
    pass

narrow = Mine(0.1, bounds=None)
number = 3
"""


@pytest.mark.parametrize("name", THREATS)
def test_every_built_in_threat_keeps_the_contract(name):
    threat, x = THREATS[name](1).with_eps(0.5 if name.startswith("l") else 2), torch.rand(6, 3, 8, 8)
    sample = threat.sample(x, generator=torch.Generator().manual_seed(0))
    assert threat.name == name and threat.describe()
    assert threat.contains(x, sample).all() and threat.contains(x, x).all() and not torch.equal(sample, x)
    assert not threat.contains(x, 1 - x.round()).any() and not threat.contains(x, x * torch.nan).any()
    assert torch.equal(threat.with_eps(0).sample(x), x)
    assert threat_from_dict(json.loads(json.dumps(threat.to_dict(), allow_nan=False))) == threat


def test_a_projection_is_enough_for_exact_steps():
    threat, x, gradient = Shift(0.1, bounds=None), torch.rand(5, 7), torch.randn(5, 7) * 1e-20
    best = x + 0.1 * gradient.sum(1, keepdim=True).sign()
    torch.testing.assert_close(threat.extreme(x, gradient), best)
    torch.testing.assert_close(threat.step(x, x, gradient, 0.05), (x + best) / 2)


def test_what_a_threat_lacks_is_named():
    class Untestable(im.Threat):
        sample = Shift.sample

    with pytest.raises(im.InputError, match="must define contains"):
        Untestable(0.1)
    with pytest.raises(im.InputError, match="Dropped does not define project"):
        Dropped(1).project(torch.rand(2, 3), torch.rand(2, 3))


def test_every_field_is_saved():
    @dataclass(frozen=True)
    class Fields(Shift):
        setting: object = None

    class Handwritten(Shift):
        def __init__(self, setting):
            super().__init__(0.1)
            self.setting = setting

    settings = [1, 2, "a", (1, 2), {"a": 1}, torch.ones(2), torch.zeros(2), im.L2(1), im.L2(2), abs, torch.float16]
    for make in (lambda setting: Fields(0.1, setting), Handwritten):
        records = [json.dumps(make(setting).to_dict(), allow_nan=False) for setting in settings]
        assert len(set(records)) == len(settings) and records[5] == json.dumps(make(torch.ones(2)).to_dict())
    assert str(Fields(0.1, 3)) == "fields 0.1 (setting=3)"


def test_a_stored_threat_is_shown_and_never_run(tmp_path):
    (tmp_path / "my.py").write_text(FILE)
    threat = parse_threat(f"{tmp_path}/my.py:Mine")
    stored = threat_from_dict(json.loads(json.dumps(threat.to_dict())))
    assert (str(stored), stored.describe(), stored.to_dict()) == (str(threat), threat.describe(), threat.to_dict())
    with pytest.raises(im.InputError, match=r"--threat my\.py:Mine"):
        im.evaluate(torch.nn.Linear(3, 2), (torch.rand(4, 3), torch.zeros(4)), stored)


def test_threats_by_name(tmp_path):
    (tmp_path / "my.py").write_text(FILE)
    assert parse_threat("Linf:8/255") == im.Linf(8 / 255)
    assert parse_threat("l3", eps=0.5, bounds=None) == im.Lp(0.5, p=3, bounds=None)
    of_class, of_instance = (parse_threat(f"{tmp_path}/my.py:{name}", bounds=(0, 9)) for name in ("Mine", "narrow"))
    assert (of_class.eps, of_class.bounds, of_instance.eps, of_instance.bounds) == (0.25, (0, 9), 0.1, None)
    for text, message in [
        ("lnf:0.1", "Did you mean 'linf'"),
        ("linf", "size once"),
        ("l2:1,2", "2 numbers"),
        ("l3:1,2", "2 numbers"),
        ("linf:wide", "not a number"),
        (f"{tmp_path}/my.py:Sized", "--eps"),
        (f"{tmp_path}/my.py:number", "subclass of im.Threat"),
    ]:
        with pytest.raises(im.InputError, match=message):
            parse_threat(text)


@pytest.mark.parametrize("threat", [im.L2(0.3), im.L1(0.5), im.Lp(0.2, p=3), im.Linf(0.1)], ids=str)
def test_a_projection_takes_points_that_require_a_gradient(threat):
    x, x_adv = torch.rand(4, 9), torch.randn(4, 9, requires_grad=True)
    assert threat.contains(x, threat.project(x, x_adv)).all()
