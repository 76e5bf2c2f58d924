"""A user's objective in a run: set, recorded, resumed, and never loaded by a file."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import ironmargin as im
from ironmargin.storage.files import read_tensors
from tests.training.helpers import QUICK, assert_same_weights, quick, stateful_network
from tests.training.test_resume import interrupted

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGS = [part for key, value in QUICK.items() for part in ("--set", f"{key}={value}")]
THREAT = im.Linf(0.125)


@dataclass(frozen=True, kw_only=True)
class Pairing(im.Objective):
    weight: float = 0.5

    def clean_loss(self, logits, y):
        return cross_entropy(logits, y, reduction="none")

    def adversarial_loss(self, logits, adversarial_logits, y):
        return self.weight * (adversarial_logits - logits).square().mean(1)


class Distilled(Pairing):
    def adversarial_term(self, context):
        return (context.adversarial.logits - context.teacher(context.x).logits).square().mean(1)


@pytest.fixture
def file(tmp_path):
    """The example, which leaves a mark whenever it runs."""
    path = tmp_path / "my.py"
    path.write_text((EXAMPLES / "mean_teacher.py").read_text() + f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    return path


def test_a_class_and_an_instance_train_alike_and_record_their_options(tmp_path):
    by_class = quick(tmp_path / "class", {"objective.weight": "1/4"}, objective=Pairing)
    instance = Pairing(THREAT, weight=0.25, attack_steps=2, attack_maximises="guided")
    by_instance = quick(tmp_path / "instance", objective=instance)
    assert_same_weights(by_class.path, by_instance.path)
    assert by_class.config["objective"] == by_instance.config["objective"]
    assert by_class.config["objective"].items() >= {"name": "test_own_objective.py:Pairing", "weight": 0.25}.items()


@pytest.mark.slow
def test_a_copy_of_trades_ends_in_its_weights(tmp_path):
    class Copy(im.TRADES):
        def adversarial_term(self, context):
            return self.adversarial_loss(context.clean.logits, context.adversarial.logits, context.y)

    assert_same_weights(quick(tmp_path / "a", objective=Copy).path, quick(tmp_path / "b", objective="trades").path)


@pytest.mark.slow
def test_an_instance_brings_its_threat(tmp_path, cli):
    with pytest.warns(im.IronmarginWarning, match=r"threat\.eps is 0\.5, not 0\.1"):
        run = quick(tmp_path, {"threat.eps": 0.1}, objective=im.TRADES(im.L2(0.5, bounds=None), attack_steps=2))
    result = json.loads(cli("evaluate", run.path, "--limit", 5, "--protocol", "pgd40", "--json").out)
    assert result["threat"] == im.L2(0.5, bounds=None).to_dict()
    assert cli("train", "--resume", run.path).code == 0
    assert quick(tmp_path / "plain", objective=im.Standard(attack_steps=2)).config["threat"]["eps"] == 0.125


def test_an_instances_threat_on_a_table_is_not_in_deviations(tmp_path):
    settings = {"data": EXAMPLES.parent / "tests/fixtures/table-v1/leaves.csv", "data.label": "kind"}
    with pytest.warns(im.IronmarginWarning, match="each column's own units"):
        quick(tmp_path, settings, threat=im.Linf(0.1, bounds=None))


@pytest.mark.slow
def test_it_resumes_exactly_and_notices_a_changed_file(tmp_path, file, monkeypatch, cli):
    spec = f"{file}:MeanTeacher"
    whole = quick(tmp_path / "whole", model=stateful_network(), objective=spec)
    out = interrupted(tmp_path / "run", monkeypatch, model=stateful_network(), objective=spec)
    before, source = (out / "last.safetensors").read_bytes(), file.read_text()
    file.write_text(source.replace("self.beta *", "2 * self.beta *"))
    with pytest.raises(im.InputError, match="source file or its settings have changed"):
        quick(out, model=stateful_network(), objective=spec, resume=True)
    assert (out / "last.safetensors").read_bytes() == before
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "my.py").write_text(source)
    quick(out, model=stateful_network(), objective=f"{tmp_path}/elsewhere/my.py:MeanTeacher", resume=True)
    assert_same_weights(whole.path, out)


def test_the_run_opens_without_its_code_and_never_loads_it(tmp_path, file, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    assert cli("train", *FLAGS, "--objective", "my.py:MeanTeacher", "--set", "objective.beta=3").code == 0
    run = Path("runs/digits-MeanTeacher-1")
    Path("ran").unlink()
    file.write_text(file.read_text() + "# so that it would run again\n")
    assert cli("evaluate", run, "--limit", 5, "--protocol", "pgd40").code == cli("report", run).code == 0
    page = (run / "report.html").read_text()
    assert (
        "no theorem is known" in page and "MeanTeacher (beta = 3)" in page and "--objective my.py:MeanTeacher" in page
    )
    for command in (["--resume", run], [run / "config.yaml"], [run / "config.yaml", "--dry-run"]):
        refused = cli("train", *command)
        assert (refused.code, "--objective my.py:MeanTeacher" in refused.err) == (2, True)
    with pytest.raises(im.InputError, match="objective="):
        im.train(QUICK | {"objective": "my.py:MeanTeacher"})
    assert not Path("ran").exists()
    assert "beta: 3" in cli("train", run / "config.yaml", "--objective", f"{file}:MeanTeacher", "--dry-run").out


@pytest.mark.slow
def test_an_option_that_is_a_function_is_needed_again(tmp_path):
    def with_loss(loss):
        return im.AdversarialTraining(THREAT, loss=loss, attack_steps=2)

    quick(tmp_path, objective=with_loss(im.losses.sum_loss))
    with pytest.raises(im.InputError, match="objective= in Python"):
        quick(tmp_path, resume=True)
    with pytest.raises(im.InputError, match="have changed"):
        quick(tmp_path, objective=with_loss(im.losses.max_loss), resume=True)
    assert len(quick(tmp_path, objective=with_loss(im.losses.sum_loss), resume=True).metrics) == 2


@pytest.mark.slow
def test_a_handwritten_constructor_takes_options(tmp_path):
    class Handwritten(Pairing):
        def __init__(self, threat, strength, **options):
            super().__init__(threat, weight=2 * strength, **options)

    with pytest.raises(im.InputError, match="missing a required argument: 'strength'"):
        quick(tmp_path / "none", objective=Handwritten)
    run = quick(tmp_path / "run", {"objective.strength": 0.25}, objective=Handwritten)
    assert_same_weights(
        run.path, quick(tmp_path / "usual", {"objective.attack_maximises": "term"}, objective=Pairing).path
    )
    assert len(im.train(out=run.path, resume=True, objective=Handwritten, progress=False, report=False).metrics) == 2


def test_the_context_shows_the_runs_progress_and_average(tmp_path):
    seen, probe = [], torch.rand(2, 1, 8, 8)

    class Watching(Pairing):
        def clean_term(self, context):
            seen.append((context.progress, context.average(probe).logits))
            return super().clean_term(context)

    after = []
    run = quick(tmp_path, objective=Watching, callbacks=[lambda epoch, model: after.append(model(probe))])
    steps = run.metrics[-1]["step"]
    assert [progress for progress, _ in seen[-steps:]] == [step / steps for step in range(steps)]
    torch.testing.assert_close(seen[-steps // 2][1], after[0])


@pytest.mark.slow
def test_a_teacher_is_a_run_or_a_module_and_may_not_change(tmp_path):
    teacher = quick(tmp_path / "teacher", {"training.epochs": 1})
    with pytest.warns(im.IronmarginWarning, match=r"sup-comp-sum does not use training\.teacher"):
        quick(tmp_path / "unused", {"training.teacher": teacher.path, "training.epochs": 1})
    by_path = quick(tmp_path / "path", {"training.teacher": teacher.path}, objective=Distilled)
    instance = Distilled(THREAT, attack_steps=2, attack_maximises="guided").with_state(teacher=teacher.model)
    assert_same_weights(by_path.path, quick(tmp_path / "module", objective=instance).path)
    with pytest.raises(im.InputError, match=r"teacher is not what"):
        quick(by_path.path, {"training.teacher": tmp_path / "module"}, objective=Distilled, resume=True)


def test_declared_defaults_yield_to_settings(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Declaring(Pairing):
        attack_steps: int = 1
        trainer_defaults = {"training.radius_ramp": 0.5, "training.epochs": 7, "objective.weight": 2}  # noqa: RUF012

    settings = {"objective.attack_steps": None, "training.epochs": 1}
    config = quick(tmp_path, settings, objective=Declaring).config
    assert (config["training"]["radius_ramp"], config["training"]["epochs"]) == (0.5, 1)
    assert (config["objective"]["attack_steps"], config["objective"]["weight"]) == (1, 2)


class Undecorated(Pairing):
    extra: float = 1.0


class Averaging(Pairing):
    def clean_loss(self, logits, y):
        return cross_entropy(logits, y)


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        (Pairing, {"objective.wieght": 1}, "Did you mean 'weight'"),
        (Pairing, {"objective.weight": "high"}, "weight must be a finite number"),
        (Undecorated, {"objective.extra": 2}, "@dataclass"),
        (Averaging, {}, r"clean_loss must return one value for each example"),
        (Distilled, {}, "training.teacher"),
        (cross_entropy, {}, "cross_entropy is not an objective"),
        (None, {"objective": Pairing}, "as objective="),
        (Pairing(im.Linf(0.1, bounds=(0, 0.5)), attack_steps=2), {}, "outside the threat's bounds"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, objective, settings, message):
    with pytest.raises(im.InputError, match=message):
        quick(tmp_path / "run", settings, objective=objective)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_kept_epochs_and_callbacks_have_the_same_weights_and_leave_the_run_alone(tmp_path, cli):
    seen, epochs = {}, []

    def look(epoch, model):
        assert not model.training
        model(torch.rand(4, 1, 8, 8))
        seen[epoch["epoch"]] = {name: value.clone() for name, value in model.state_dict().items()}

    settings, callbacks = {"training.epochs": 4}, [look, epochs.append, lambda epoch, own=1: epochs.append(own)]
    run = quick(tmp_path / "run", settings | {"training.keep_every": 2}, model=stateful_network(), callbacks=callbacks)
    assert sorted(path.name for path in run.path.glob("epoch-*")) == ["epoch-002.safetensors", "epoch-004.safetensors"]
    torch.testing.assert_close(read_tensors(run.path / "epoch-002.safetensors"), seen[2])
    assert epochs[:2] == [run.metrics[0], 1]
    assert_same_weights(run.path, quick(tmp_path / "plain", settings, model=stateful_network()).path)


@pytest.mark.slow
def test_a_callback_from_the_command_line(tmp_path, cli):
    (tmp_path / "log.py").write_text("def log(epoch, model):\n    print('saw', epoch['epoch'], type(model).__name__)\n")
    flags = ["--callback", f"{tmp_path}/log.py:log", "--set", "training.keep_every=1", "--out", tmp_path / "run"]
    assert "saw 2 Normalized" in cli("train", *FLAGS, *flags).out
    assert cli("evaluate", tmp_path / "run/epoch-001.safetensors", "--limit", 2, "--protocol", "pgd40").code == 0


def test_a_run_gives_its_splits_and_shows_itself(tmp_path):
    x, y = torch.rand(200, 4), torch.arange(200) % 2
    settings = {
        "threat.eps": 0.01,
        "evaluation.split": "test",
        "evaluation.protocol": "pgd40",
        "evaluation.radii": None,
    }
    run = quick(tmp_path / "<b>", settings, data=(x + y[:, None], y))
    splits = {name: run.split(name) for name in ("train", "validation", "test")}
    assert [len(labels) for _, labels in splits.values()] == [120, 40, 40]
    assert len(torch.cat([inputs for inputs, _ in splits.values()]).unique(dim=0)) == 200
    inputs, labels = splits["test"]
    assert (run.model(inputs).argmax(1) == labels).float().mean() == pytest.approx(run.evaluation.clean_accuracy)
    assert f"{run.evaluation.robust_accuracy:.1%}" in run._repr_html_() and "&lt;b&gt;" in run._repr_html_()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: text.index("training:")],
        lambda text: text[: text.index("  epochs") + 5],
        lambda text: text[: text.index("device:")],
        lambda text: "",
        lambda text: text.replace("epochs: ", "epochs: 1"),
        lambda text: text.replace("  lr: ", "  lr: fast"),
        lambda text: text.replace("  eps: 0.", "  eps: 0.0"),
    ],
)
def test_a_damaged_config_gets_one_message_and_changes_nothing(tmp_path, cli, finished, stored, damage):
    run = shutil.copytree(EXAMPLES.parent / "tests/fixtures/table-v1/run" if stored else finished, tmp_path / "run")
    (run / "config.yaml").write_text(damage((run / "config.yaml").read_text()))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for command in (["train", "--resume"], ["report"], ["evaluate"], ["export"], ["theory"]):
        refused = cli(*command, run)
        assert (refused.code, len(refused.err.splitlines())) == (2, 1) and "damaged or was edited" in refused.err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return quick(tmp_path_factory.mktemp("finished")).path
