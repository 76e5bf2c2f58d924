import pytest

import ironmargin as im
from ironmargin.auditing import Audit


@pytest.mark.slow
def test_an_audit_on_the_device_pairs_with_one_from_the_cpu(cli, tmp_path):
    settings = {"data": "digits", "model": "linear", "objective": "standard", "threat.eps": 0.05, "device": "cpu"}
    settings |= {"training.epochs": 2, "evaluation.split": "none"}
    run = im.train(settings, out=tmp_path / "run", progress=False, report=False)
    plan = tmp_path / "plan.yaml"
    plan.write_text("sample: 20\nthreats: [{threat: main, protocol: pgd40}]\ncorruptions: [noise]")
    assert cli("audit", run.path, plan, "--device", "cpu", "--out", tmp_path / "cpu").code == 0
    assert cli("audit", run.path, plan, "--against", tmp_path / "cpu", "--max-drop", "0%", "--out", tmp_path).code == 0
    assert Audit.load(tmp_path).hardware != Audit.load(tmp_path / "cpu").hardware
