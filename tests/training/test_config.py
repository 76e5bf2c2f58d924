import subprocess
import sys

import pytest

import ironmargin as im
from ironmargin.config.settings import OBJECTIVE_NAMES, parse_assignments, parse_config, read_config
from ironmargin.objectives import OBJECTIVES
from tests.training.helpers import quick

CLEAN = "data: digits\nthreat:\n  eps: 8/255\ntraining:\n  lr: 1e-3\n  augment: [crop]\n"


def read(tmp_path, content):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config(read_config(path))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "---\ndata.source: digits\nthreat.eps: '8/255'\ntraining.lr: 0.001\ntraining.augment: crop\nmodel:\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    config = read(tmp_path, content)
    assert (config.data.source, config.threat.eps) == ("digits", 8 / 255)
    assert (config.training.lr, config.training.augment) == (0.001, ("crop",))


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "training:\n  epochs: 3\n", "line 7: 'training' is given twice"),
        (CLEAN.replace("  lr", "\tlr"), "line 5.*spaces"),
        ("# größe\n".encode("cp1252"), "Save it as UTF-8"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("", "no settings"),
        ("threat: {eps: '0,5'}", "not a number"),
        (BOMB, "100,000 values"),
        ("a: &a [*a]", "100,000 values"),
        ("[" * 5000, "cannot be read"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(im.InputError, match=message):
        read(tmp_path, content)


def test_an_objectives_numbers_may_be_quoted():
    options = parse_config({"objective": {"name": "psal", "nu": "0.5", "attack_steps": "3"}}).objective
    assert (options["nu"], repr(options["attack_steps"])) == (0.5, "3")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"name": "pgd-at", "label_smoothing": 0.2}),
        ({"attack_steps": 3, "nu": None}, {"name": "pgd-at", "label_smoothing": 0.2, "attack_steps": 3}),
        ({"label_smoothing": 0}, {"name": "pgd-at", "label_smoothing": 0}),
        ({"name": "pgd-at"}, {"name": "pgd-at"}),
    ],
)
def test_the_objective_when_none_is_named(given, expected):
    assert parse_config({"objective": given}).objective == expected


@pytest.mark.parametrize(("key", "owner"), [("nu", "adv-comp-sum"), ("tau", "adv-comp-sum"), ("beta", "trades")])
def test_another_objectives_option_never_chooses_it(key, owner):
    with pytest.raises(im.InputError, match=f"{key} is an option of .*--objective {owner}"):
        parse_config({"objective": {key: 1}})


def test_the_default_objective_has_a_bound():
    options = dict(parse_config({}).objective)
    for n_classes in (2, 10, 100):
        found = im.theory.guarantee(options["name"], n_classes=n_classes, label_smoothing=options["label_smoothing"])
        assert found.bound == "ironmargin's bound for smoothed labels"
        assert "the adversarial error is at most" in found.guaranteed


def test_options_win_and_another_objective_keeps_the_attack():
    base = {
        "objective": {"name": "psal", "nu": 2, "attack_steps": 3, "attack_maximises": "guided"},
        "training": {"lr": 1, "epochs": 2},
    }
    settings = read_config(base, parse_assignments(["objective=trades", "training.lr=5e-2", "objective.beta=1/2"]))
    config = parse_config(settings)
    assert config.objective == {"name": "trades", "attack_steps": 3, "beta": 0.5}
    assert (config.training.lr, config.training.epochs) == (0.05, 2)


def test_a_wrong_path_or_option_is_refused_before_torch_loads(tmp_path):
    script = """
import sys
from ironmargin.cli.app import main
mistakes = '''train --data nope.csv; train --data digits --epochs 0; train --data digits --eps big; preview --data nope
train --data digits --weights nope.pt; compare --data nope.csv; evaluate nope; evaluate . --protocol nope
certify nope.onnx; report nope; train --data digits --objective nope; train --data .
audit . --data nope; profile nope; evaluate . --limit 0; predict . nope.png; export nope; verify a.onnx a.vnnlib'''
for command in mistakes.replace("\\n", ";").split(";"):
    assert main(command.split()) == 2 and "torch" not in sys.modules, command
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Error: ")) == (0, 18), done.stderr


def test_the_names_that_are_checked_early_are_the_objectives():
    assert tuple(OBJECTIVES) == OBJECTIVE_NAMES


def test_a_mistyped_key_is_refused_before_torch_loads():
    script = """
import sys
from ironmargin.cli.app import main
for command in (["train", "cifar10-quick"], ["compare", "--data", "digits"], ["evaluate", "run"]):
    for key in ("training.epoch", "trainig.lr", "data.lable", "model.wieghts", "evaluation.limt", "threat.epsilon"):
        assert main([*command, "--set", f"{key}=1"]) == 2
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Did you mean")) == (0, 18), done.stderr


def test_the_early_check_of_paths_counts_what_set_gives(cli, tmp_path):
    run = quick(tmp_path / "run")
    brief = ["--eps", 0.1, "--protocol", "pgd40", "--limit", 2, "--data", "nope", "--set", "data.source=digits"]
    assert cli("evaluate", "linear", "--set", f"model.weights={run.path}", *brief).code == 0
