"""Users' objectives beside ours."""

from pathlib import Path

import pytest
import torch

import ironmargin as im
from tests.compare.helpers import TINY, forbid_training, read, rows
from tests.training.test_own_objective import EXAMPLES, Pairing

SETTINGS = {
    **{"data": "digits", "model": "linear", "training.epochs": 1, "training.batch_size": 256},
    **{"validation.examples": 60, "validation.select": "last", "evaluation.protocol": "pgd40", "evaluation.limit": 60},
}


def test_one_command_sets_the_examples_beside_trades(tmp_path, cli):
    files = [EXAMPLES / "mean_teacher.py", EXAMPLES / "feature_penalty.py"]
    assert all(len(file.read_text().splitlines()) < 25 for file in files)
    listed = f"trades,teacher={files[0]}:MeanTeacher,{files[1]}:Features"
    done = cli(
        "compare", *TINY, "--model", "mlp", "--epochs", 4, "--objectives", listed, "--seeds", 1, "--out", tmp_path
    )
    assert done.code == 0, done.err
    robust = {label: row["robust"]["mean"] for label, row in rows(tmp_path).items()}
    assert list(robust) == ["trades", "teacher", "Features"] and min(robust.values()) > 0.3
    assert str(EXAMPLES) not in (tmp_path / "results.json").read_text()
    assert (tmp_path / "comparison.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_call_grids_a_class_and_an_instance(tmp_path, monkeypatch):
    def compare():
        objectives = {"trades": "trades", "<class>": Pairing, "instance": Pairing(im.Linf(0.05), attack_steps=1)}
        grid = {
            "trades:objective.beta": [1, 6],
            "<class>:objective.weight": [1, 2],
            "instance:objective.weight": (1, 3),
        }
        return im.compare(SETTINGS, objectives=objectives, grid=grid, seeds=1, out=tmp_path, progress=False)

    study = compare()
    assert study.to_dict() == read(tmp_path) and study.results.setting.threat == "ℓ∞ 0.05"
    trials = [study.results.runs[trial.run].config for trial in study["instance"].trials]
    assert [(trial["objective.weight"], trial["objective.attack_steps"]) for trial in trials] == [(1, 1), (3, 1)]
    assert "<class>" in str(study) and "&lt;class&gt;" in study._repr_html_()
    forbid_training(monkeypatch)
    assert compare().results == study.results


def test_a_study_needs_the_code_again_and_notices_a_change(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    file = Path("my.py")
    file.write_text((EXAMPLES / "mean_teacher.py").read_text())
    listed = ["--objectives", "mine=my.py:MeanTeacher"]
    assert cli("compare", *TINY, *listed, "--set", "objective.beta=2", "--seeds", 1, "--out", "study").code == 0
    assert "0 to do" in cli("compare", "study", *listed, "--dry-run").out

    file.write_text(file.read_text() + "open('ran', 'w').close()\n")
    Path("study.yaml").write_text("data: digits\ncompare: {objectives: [trades, 'my.py:MeanTeacher']}")
    for source in (["study"], ["study", "--objectives", "mine"], ["study.yaml"]):
        refused = cli("compare", *source)
        assert (refused.code, "my.py:MeanTeacher (objectives=" in refused.err) == (2, True)
    assert cli("report", "study").code == 0 and not Path("ran").exists()
    outline = cli("compare", "study", *listed, "--dry-run").out
    assert "1 to do" in outline and "source" in outline


@pytest.mark.slow
def test_data_from_python(tmp_path):
    y = torch.arange(400) % 2
    settings = {key: value for key, value in SETTINGS.items() if key != "data"} | {"training.batch_size": 32}
    data, threat = (torch.rand(400, 3) + y[:, None], y), im.L2(0.05, bounds=None)
    study = im.compare(settings, objectives=[Pairing], data=data, threat=threat, seeds=1, out=tmp_path, progress=False)
    assert study["Pairing"].robust.mean > 0.9


def test_mistakes_are_named(tmp_path):
    class Local(Pairing):
        pass

    for arguments, message in [
        ({"objectives": [im.TRADES(im.Linf(0.1)), Pairing(im.Linf(0.2))]}, "Give one threat to all"),
        ({"objectives": [Local], "jobs": 2}, "top level of a file"),
        ({"objectives": {"mine": len}}, "not an objective"),
        ({"model": torch.nn.Linear(2, 2)}, "builds its own model"),
    ]:
        with pytest.raises(im.InputError, match=message):
            im.compare(SETTINGS, out=tmp_path, progress=False, **arguments)


@pytest.mark.slow
def test_other_processes_get_the_same_figures(tmp_path, cli):
    command = ["compare", *TINY, "--objectives", f"{EXAMPLES}/mean_teacher.py:MeanTeacher", "--seeds", 2]
    for jobs in (1, 2):
        assert cli(*command, "--jobs", jobs, "--out", tmp_path / str(jobs)).code == 0
    first, second = (rows(tmp_path / name)["MeanTeacher"] for name in "12")
    assert (first["runs"], first["robust"]) == (second["runs"], second["robust"])
