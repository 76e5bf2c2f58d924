import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import ironmargin as im
from ironmargin.data import Data
from ironmargin.storage.files import read_tensors
from tests.training.helpers import assert_same_weights, quick, stateful_network


@pytest.mark.slow
def test_the_command_goes_from_data_to_a_measured_model(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    done = cli(
        "train", "--data", "digits", "--model", "mlp", "--epochs", 6, "--set", "objective.attack_steps=2", "--json"
    )
    result, run = json.loads(done.out), tmp_path / "runs" / "digits-sup-comp-sum-1"
    assert 0.6 < result["robust_accuracy"] < result["clean_accuracy"]
    assert result == json.loads((run / "evaluation.json").read_text())
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 6
    assert "the supremum of the comp-sum loss (τ = 1.5" in done.err
    assert json.loads(cli("evaluate", run, "--json").out)["robust_accuracy"] == result["robust_accuracy"]

    assert cli("train", run / "config.yaml", "--set", "evaluation.split=none").code == 0
    assert_same_weights(run, run.with_name("digits-sup-comp-sum-2"))


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "psal"},
        {"objective": "trades", "threat.norm": "l2", "threat.eps": 0.3},
        {"objective": "pgd-at", "threat.norm": "l1", "threat.eps": 1},
        {"objective": "mart"},
        {"objective": "score"},
        {"objective": "standard", "objective.tau": 1.5},
        {
            "objective": "adv-comp-sum",
            "objective.scores": "logits",
            "objective.nu": 0.1,
            "objective.attack_rule": "adam",
        },
        {"objective.label_smoothing": 0.1, "training.cutmix": 0.3},
        {"training.awp": 0.005, "training.repeats": 2},
    ],
    ids=str,
)
def test_each_objective_and_addition_learns_digits(tmp_path, settings):
    run = quick(tmp_path, {"model": "mlp", "training.epochs": 5, "validation.examples": 100, **settings})
    assert run.metrics[-1]["validation_clean_accuracy"] > 0.8


def test_extra_data_teaches_a_class_that_the_data_lacks(tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.images[:, None] / 16).astype("float32"), digits.target
    np.savez(tmp_path / "extra.npz", image=x[:900][y[:900] == 7], label=y[:900][y[:900] == 7])
    data = {"train": (x[:900][y[:900] != 7], y[:900][y[:900] != 7]), "test": (x[900:], y[900:])}
    settings = {"threat.eps": 0.05, "training.epochs": 6, "training.extra_data": tmp_path / "extra.npz"}
    with pytest.warns(im.IronmarginWarning, match="No training example"):
        run = quick(tmp_path / "run", settings | {"training.extra_share": 0.1}, data=data)
    assert (run.model(torch.from_numpy(x[900:][y[900:] == 7])).argmax(1) == 7).float().mean() > 0.7


def test_a_seed_repeats_a_run_and_leaves_the_global_generator_alone(tmp_path):
    before = torch.get_rng_state()
    first = quick(tmp_path / "first", model=stateful_network())
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(123)
    assert_same_weights(first.path, quick(tmp_path / "second", model=stateful_network()).path)
    with pytest.raises(AssertionError):
        assert_same_weights(first.path, quick(tmp_path / "other", {"seed": 1}, model=stateful_network()).path)


def test_the_best_checkpoint_is_chosen_without_the_test_set(tmp_path, monkeypatch):
    monkeypatch.setattr(Data, "test", property(lambda _: pytest.fail("the test set was read")))
    weights = []

    def keep(_):
        weights.append(read_tensors(tmp_path / "last.safetensors"))

    run = quick(tmp_path, {"training.epochs": 8, "evaluation.split": "validation"}, callbacks=[keep])
    ranks = [(e["validation_robust_accuracy"], e["validation_clean_accuracy"], e["epoch"]) for e in run.metrics]
    torch.testing.assert_close(im.load(tmp_path).state_dict(), weights[max(ranks)[-1] - 1])
    torch.testing.assert_close(run.model.state_dict(), weights[max(ranks)[-1] - 1])
    assert run.evaluation.examples == 40


def test_a_collapse_is_reported(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model[1].bias.data[3] = 1e4
    with pytest.warns(im.IronmarginWarning, match="collapsed"):
        quick(tmp_path, model=model)


def test_logits_without_warm_up_or_clipping_diverge_with_advice(tmp_path, cli):
    risky = [
        "objective=adv-comp-sum",
        "objective.scores=logits",
        "training.warmup=0",
        "training.clip_norm=0",
        "training.lr=0.4",
    ]
    options = [word for setting in [*risky, "training.optimizer=sgd"] for word in ("--set", setting)]
    failed = cli("train", "--data", "digits", "--model", "mlp", "--out", tmp_path, *options)
    assert failed.code == 1
    assert all(cure in failed.err for cure in ("clip_norm=1", "scores=softmax", "warmup=0.1"))


@pytest.mark.filterwarnings("ignore:The model has collapsed")
def test_imbalanced_classes_are_balanced_in_training_and_in_the_choice(tmp_path):
    y = (torch.arange(2500) % 20 == 0).long()
    x = torch.randn(2500, 4) + y[:, None]
    settings = {"threat.eps": 0.2, "training.epochs": 12, "validation.examples": 800}
    runs = {
        balance: quick(tmp_path / balance, settings | {"training.balance": balance}, data=(x, y))
        for balance in ("auto", "weights", "none")
    }
    assert runs["auto"].config["training"]["balance"] == "sampling"
    assert runs["auto"].config["validation"]["select"] == "balanced-robust"
    scores = {name: run.metrics[-1]["validation_balanced_robust_accuracy"] for name, run in runs.items()}
    assert min(scores["auto"], scores["weights"]) > scores["none"] + 0.08


@pytest.mark.filterwarnings("ignore:The model has collapsed")
def test_a_frozen_backbone_keeps_its_weights_and_statistics(tmp_path):
    run = quick(tmp_path, {"training.backbone_lr_scale": 0}, model=stateful_network())
    start = stateful_network().state_dict()
    changed = {name for name, value in run.model.state_dict().items() if not torch.equal(value, start[name])}
    assert changed == {"6.weight", "6.bias"}
    assert all(parameter.requires_grad for parameter in run.model.parameters())


def test_fine_tuning_random_weights_gets_a_warning(tmp_path):
    with pytest.warns(im.IronmarginWarning, match="random weights"):
        quick(tmp_path, {"training.backbone_lr_scale": 0.3, "training.epochs": 1})


def test_a_model_that_cannot_be_channels_last_still_trains(tmp_path):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions, self.head = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3)), nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.convolutions(x).view(len(x), -1))

    assert len(quick(tmp_path, model=Viewing()).metrics) == 2


def test_a_float64_model_and_numpy_settings(tmp_path):
    settings = {"objective": "psal", "objective.nu": np.float32(0.5), "threat.bounds": (np.zeros((1, 8, 8)), np.inf)}
    run = quick(tmp_path, settings, model=stateful_network().double())
    assert run.metrics[-1]["validation_clean_accuracy"] > 0.3
    assert im.train(model=stateful_network().double(), out=tmp_path, resume=True).config == run.config


def test_tensorboard_gets_each_epoch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = quick(tmp_path, {"training.tensorboard": True})
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([epoch["loss"] for epoch in run.metrics])


@pytest.mark.parametrize("existing", ["manifest.json", "config.yaml", "best.safetensors"])
def test_nothing_is_overwritten(tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(im.InputError, match="--out"):
        quick(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(existing, "mine")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--objective trade", "Did you mean 'trades'"),
        ("--model wrn-27-10", "6n + 4"),
        ("--eps 8", "8/255"),
        ("--eps eight", "threat.eps"),
        ("--norm l0", "Unknown norm"),
        ("--norm l3", "--eps"),
        ("--epochs 0", "training.epochs"),
        ("--device cuda:99", "not available"),
        ("--batch-size 1", "BatchNorm"),
        ("--set training.epoch=3", "Did you mean 'training.epochs'"),
        ("--set trainer.lr=3", "Did you mean 'training'"),
        ("--set training.lr", "KEY=VALUE"),
        ("--set training.lr=[1", "--set training.lr"),
        ("--set training=3", "must be a section"),
        ("--set training.augment=[corp]", "Did you mean 'crop'"),
        ("--set training.repeats=7", "multiple"),
        ("--set objective.beta=6", "--objective trades"),
        ("--objective psal --set objective.nu=high", "nu must be a finite number"),
        ("--objective psal --set objective.form=binary", "two classes"),
        ("--set validation.examples=99999", "Lower it"),
        ("--set validation.examples=0 --set evaluation.split=validation", "held out"),
        ("--set threat.bounds=[0,0.5]", "outside the threat's bounds"),
        ("--set evaluation.protocol=best", "protocol"),
        ("--set evaluation.protocol=autoattack --norm l3 --eps 0.1", "fast"),
        ("--set evaluation.protocol=reference --set threat.bounds=none", "autoattack"),
        ("no-such-recipe", "Unknown recipe"),
        ("missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(tmp_path, cli, options, message):
    refused = cli("train", "--data", "digits", "--out", tmp_path / "run", *options.split())
    assert (refused.code, refused.out, len(refused.err.splitlines())) == (2, "", 1)
    assert message in refused.err
    assert not (tmp_path / "run").exists()


def test_no_data_is_a_mistake(tmp_path, cli):
    assert "--data" in cli("train").err
    assert "no run to resume" in cli("train", "--resume", tmp_path / "typo").err


def test_help_and_theory_leave_torch_unloaded():
    script = """
import sys, ironmargin as im
from ironmargin.cli.app import main
main(["--help"]), main(["train", "--help"]), im.theory.transform(0.3, tau=1.0, n_classes=10)
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_every_public_name_exists():
    for package in (im, im.losses, im.attacks, im.theory):
        assert all(getattr(package, name) is not None for name in package.__all__)


@pytest.mark.cuda
def test_training_on_cuda(tmp_path):
    run = quick(tmp_path, {"model": "cnn", "device": "cuda", "training.epochs": 5, "evaluation.split": "test"})
    assert run.evaluation.robust_accuracy > 0.6


def test_twelve_bit_scans_are_refused_until_they_are_stretched(tmp_path, cli):
    scans, y = np.random.default_rng(0).integers(4096, size=(20, 8, 8), dtype=np.uint16), np.arange(20) % 2
    command = "train", "--data", tmp_path / "scans.npz", "--eps", "4/255", "--dry-run", "--no-timing"
    np.savez(tmp_path / "scans.npz", x=scans, y=y)
    assert "nearly black" in cli(*command).err
    np.savez(tmp_path / "scans.npz", x=16 * scans, y=y)
    assert cli(*command).code == 0
