import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ironmargin import theory
from ironmargin.cli.theory import SECTIONS
from ironmargin.theory.guarantees import DEFAULTS
from ironmargin.workflows.theory import PROBLEMS


def test_bounds(cli):
    printed = cli("theory", "--tau", 1.5, "--n-classes", 100)
    assert printed.code == 0 and "τ = 1.5 and 100 classes" in printed.out
    assert f"{theory.inverse_transform(0.01, tau=1.5, n_classes=100):.6g}" in printed.out
    (row,) = json.loads(cli("theory", "--tau", 0, "--regret", 0.5, "--json").out)["bounds"]["rows"]
    assert row == pytest.approx({"regret": 0.5, "zero_one": 0.75**0.5, "polynomial": 1, "adversarial": 0.5})
    assert "τ = 1 and 10 classes" in cli("theory").out


def test_the_settings_that_it_suggests_can_be_pasted(cli):
    printed = cli("theory", "--objective", "psal", "--set", "rho=0.3", "--n-classes", 100)
    assert "No theorem" in printed.out and "ν ≥ 33.2" in printed.out
    again = cli("theory", "--n-classes", 100, *printed.out.splitlines()[-1].split())
    assert "PSAL Corollary 2 covers" in again.out


def test_training_lands_where_solving_does_and_is_drawn(cli, tmp_path):
    result = json.loads(cli("theory", "--counterexamples", "--figures", tmp_path / "new", "--json").out)
    for name, found in result["counterexamples"].items():
        for loss in ("smooth", "trades"):
            assert found["trained"][loss] == pytest.approx(found["solved"][loss], abs=0.003), (name, loss)
            assert found["trained"][loss]["adversarial_risk"] == PROBLEMS[name].risk(found["trained"][loss]["angle"])
        assert found["trained"]["smooth"]["adversarial_risk"] + 0.03 < found["trained"]["trades"]["adversarial_risk"]
    table = "\n".join(SECTIONS["counterexamples"](result["counterexamples"]))
    assert "0.172826" in table and "0.208092" in table

    assert sorted(result["figures"]) == sorted(map(str, (tmp_path / "new").iterdir()))
    assert len(result["figures"]) == 5
    for path in result["figures"]:
        assert np.asarray(Image.open(path).convert("HSV"))[..., 1].max() > 200  # a coloured curve was drawn


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tau", -1], "τ must be finite and at least 0"),
        (["--n-classes", 0], "at least 2"),
        (["--regret", "nan"], "regret must be finite"),
        (["--set", "nu=3"], "Add --objective"),
        (["--objective", "psal", "--set", "nu"], "like --set nu=3"),
        (["--objective", "psal", "--set", "nu=many"], "nu must be a number"),
        (["--objective", "trades", "--tau", 1], "Unknown option of trades"),
        (["--sample", 10], "applies to a trained run"),
        (["some-run", "--tau", 1], "has its own settings"),
    ],
)
def test_mistakes(cli, arguments, cause):
    printed = cli("theory", *arguments)
    assert (printed.code, printed.out) == (2, "") and cause in printed.err


@pytest.mark.parametrize(
    ("objective", "theorem", "by_papers"),
    [
        ("pgd-at", "Comp-sum Corollary 1", True),
        ("adv-comp-sum", "ironmargin's error bound", False),
        ("standard", "Comp-sum Theorem 1", True),
        ("trades", None, False),
    ],
)
def test_covered_says_whether_any_stated_bound_holds(cli, objective, theorem, by_papers):
    found = json.loads(cli("theory", "--objective", objective, "--json").out)["guarantee"]
    assert (found["covered"], found["theorem"], found["covered_by_papers"]) == (bool(theorem), theorem, by_papers)
    assert found["guaranteed"].startswith(theorem or "Nothing is guaranteed")


def test_the_docs_quote_what_it_prints(cli):
    opening = cli("theory", "--objective", "pgd-at").out.partition("\n\n")[0]
    assert f"```text\n{opening}\n```" in (Path(__file__).parents[2] / "docs" / "theory.md").read_text()


@pytest.mark.parametrize("arguments", [[], *(["--objective", name] for name in DEFAULTS)])
def test_it_explains_the_terms_that_it_prints_and_no_others(cli, arguments):
    printed = cli("theory", *arguments).out
    explained = re.findall(r"^  (\S[^:]*): ", printed.partition("\nTerms\n")[2], re.M)
    for word in ("τ", "ρ", "ν", "Γ_τ", "regret", "H-consistent", "margin loss", "supremum", "minimizability", "logits"):
        assert (word in " ".join(printed.split())) == any(word in term for term in explained), word
    assert "angle" not in explained and "Comp-sum" in explained
