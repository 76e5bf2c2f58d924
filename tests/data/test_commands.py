"""The data's promises, as the commands keep them."""

import json

from tests.data.helpers import CLASSES, pictures, put, write_folder

QUICK = ["--eps", "2/255", "--model", "linear", "--objective", "standard", "--epochs", "1"]


def test_a_corrupt_test_image_stops_a_run_at_its_start_but_not_a_trial_that_never_reads_it(cli, tmp_path):
    write_folder(tmp_path / "data/train", *pictures(30))
    broken = put(tmp_path / "data/test/ant/broken.png", "not an image")
    command = ["train", "--data", tmp_path / "data", *QUICK]

    result = cli(*command, "--out", tmp_path / "run")
    assert result.code == 2 and str(broken) in result.err and "Epoch" not in result.err
    assert cli(*command, "--set", "evaluation.split=none", "--out", tmp_path / "trial").code == 0


def test_a_table_without_a_header_trains_and_predicts(cli, tmp_path):
    table = put(tmp_path / "rows.csv", "".join(f"{'ab'[n % 2]},{n % 2}.5,{n % 3}\n" for n in range(30)))
    assert cli("train", "--data", table, "--no-header", "--label", 1, *QUICK, "--out", tmp_path / "run").code == 0
    assert len(cli("predict", tmp_path / "run", table).out.splitlines()) == 30
    assert "--no-header" in cli("evaluate", tmp_path / "run", "--data", table, "--no-header", "--json").out
    named = put(tmp_path / "named.csv", "column 3,column 2\n1,0.5\n")
    assert cli("predict", tmp_path / "run", named, "--header").out.startswith(f"{named}:2\t")


def test_a_run_keeps_its_label_file_for_its_own_data_only(cli, tmp_path, monkeypatch):
    x, y = pictures(30)
    write_folder(tmp_path / "data", x, [0] * 30, ["scans"])
    put(tmp_path / "grades.csv", "scan,grade\n" + "".join(f"{n:03},{CLASSES[c]}\n" for n, c in enumerate(y)))
    monkeypatch.chdir(tmp_path)
    assert cli("train", "--data", "data", "--label-file", "grades.csv", *QUICK, "--out", "run").code == 0
    monkeypatch.chdir(write_folder(tmp_path / "other", *pictures(9, seed=1)))
    assert json.loads(cli("evaluate", "../run", "--json").out)["examples"] == 6
    assert json.loads(cli("evaluate", "../run", "--data", ".", "--json").out)["examples"] == 9


def test_a_run_continues_with_the_classes_that_it_recorded(cli, tmp_path, monkeypatch):
    write_folder(tmp_path / "data", *pictures(30), classes=["images", "test_images", "train_images"])
    with monkeypatch.context() as as_released:
        as_released.setattr("ironmargin.data.kinds.folder.containers_among", lambda names: set())
        assert cli("train", "--data", tmp_path / "data", *QUICK, "--out", tmp_path / "run").code == 0
    assert cli("train", "--resume", tmp_path / "run").code == 0
