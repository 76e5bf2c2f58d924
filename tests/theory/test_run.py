import json
import shlex
import shutil

import numpy as np
import pytest
import torch

import ironmargin as im
from ironmargin import theory

EPS = 0.05
COVERED = {
    "name": "psal",
    "rho": 1,
    "nu": 1,
    "form": "binary",
    "auxiliary": "margin",
    "scores": "logits",
    "squared": False,
}


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("arrays")
    y = generator.integers(2, size=460)
    x = (0.2 * generator.normal(size=(460, 3)) + 0.3 * y[:, None]).astype(np.float32)
    np.savez(folder / "test.npz", x=x[400:], y=y[400:])
    return (x[:400], y[:400]), (x[400:], y[400:]), folder / "test.npz"


def train(arrays, out, section, **code):
    config = {"model": "linear", "threat.eps": EPS, "training.epochs": 2, "evaluation.split": "none"}
    config["validation.examples"] = 0
    data = tuple(map(torch.from_numpy, arrays[0]))
    im.train(config | {"objective": section | {"attack_steps": 1}}, data=data, out=out, progress=False, **code)
    return out


@pytest.fixture(scope="module")
def run(arrays, tmp_path_factory):
    return train(arrays, tmp_path_factory.mktemp("run") / "linear", COVERED)


def test_a_linear_runs_figures_are_the_exact_ones(cli, arrays, run):
    _, (x, y), file = arrays
    result = json.loads(cli("theory", run, "--data", file, "--json").out)
    with torch.no_grad():
        scores = im.load(run)(torch.cat([torch.zeros(1, 3), torch.eye(3)])).numpy()
    linear = {"weight": (scores[1:] - scores[0]).T, "bias": scores[0], "x": x, "y": y, "p": np.inf}
    clean, worst = (theory.linear_margins(**linear, eps=eps) for eps in (0, EPS))

    measured = result["measured"]
    assert result["guarantee"]["theorem"] == "PSAL Corollary 2" and measured["examples"] == 60
    assert measured["clean_loss"] == pytest.approx((1 - clean).clip(0, 1).mean(), rel=1e-4)
    assert measured["adversarial_loss"] == pytest.approx((clean - worst).mean(), rel=1e-4)
    assert measured["clean_error"] == pytest.approx((clean <= 0).mean())
    assert measured["adversarial_error"] == pytest.approx((worst <= 0).mean())
    assert measured["clean_error"] < measured["adversarial_error"] < measured["scaled_loss"]


def test_label_smoothing_gets_the_sharper_ceiling(cli, arrays, tmp_path):
    command = ["theory", train(arrays, tmp_path / "run", {"label_smoothing": 0.2}), "--data", arrays[2]]
    measured, printed = json.loads(cli(*command, "--json").out)["measured"], cli(*command).out
    assert measured["adversarial_error"] < measured["scaled_excess"] < measured["scaled_loss"]
    assert printed.startswith("By ironmargin's bound for smoothed") and f"{measured['scaled_excess']:.4f}" in printed


def test_what_it_prints_claims_no_certificate(cli, arrays, run):
    printed = cli("theory", run, "--data", arrays[2], "--sample", 20).out
    assert "On 20 test examples, under ℓ∞ 0.05" in printed and "fast protocol" in printed
    assert "from below" in printed and "certif" not in printed.lower().replace("ironmargin certify", "")


@pytest.mark.parametrize("name", ["mart", "standard"])
def test_a_loss_that_bounds_nothing_is_not_scaled(cli, arrays, tmp_path, name):
    printed = cli("theory", train(arrays, tmp_path / name, {"name": name}), "--data", arrays[2]).out
    assert "surrogate loss" in printed and "factor × loss" not in printed


def test_mistakes(cli, run, tmp_path):
    for arguments, cause in [([run], "--data"), ([run, "--sample", 0], "at least 1"), ([tmp_path], "run")]:
        printed = cli("theory", *arguments)
        assert printed.code == 2 and cause in printed.err


def test_it_begins_with_three_sentences_and_a_command_to_paste(cli, arrays, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "my run; it's new")
    holds, does_not, proof = cli("theory", copy, "--data", arrays[2], "--sample", 5).out.split("\n\n")[0].splitlines()
    assert holds.startswith("PSAL Corollary 2 holds") and does_not.startswith("It is not promised")
    assert shlex.split(proof.split("`")[1]) == ["ironmargin", "certify", str(copy)]


def test_a_users_objective_has_no_theorem_even_if_its_base_class_does(cli, arrays, tmp_path):
    class Mine(im.AdversarialTraining):
        def adversarial_loss(self, logits, adversarial_logits, y):
            return super().adversarial_loss(logits, adversarial_logits, y) / 100

    out = train(arrays, tmp_path / "mine", {}, objective=Mine)
    printed = cli("theory", out)
    assert printed.code == 0 and "no theorem is known" in printed.out.splitlines()[0]
    assert "is not measured" in printed.out and "--objective" not in printed.out
    found = json.loads(cli("theory", out, "--json").out)["guarantee"]
    assert (found["covered"], found["theorem"], found["factor"]) == (False, None, None)


def test_a_users_threat_keeps_the_theorem_and_is_not_loaded(cli, arrays, tmp_path):
    class Halved(im.Linf):
        def sample(self, x, **options):
            return (x + super().sample(x, **options)) / 2

    out = train(arrays, tmp_path / "halved", {"name": "pgd-at"}, threat=Halved(EPS, bounds=None))
    result = json.loads(cli("theory", out, "--json").out)
    assert result["guarantee"]["theorem"] == "Comp-sum Corollary 1" and "your own code" in result["not_measured"]
