"""A table and linear models whose verdicts can be worked out by hand."""

import csv
from pathlib import Path

import numpy as np
import pytest

MODELS = """
import torch
from torch import nn

def shifted(bias):
    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0, 0.0], [1.0, 0.0]]), torch.tensor([0.0, bias])
    return layer

def good():
    return shifted(0.0)

def worse():
    return shifted(0.4)

def backwards():
    layer = good()
    layer.weight.data *= -1
    return layer

def arrays():
    return lambda x: x.astype("float64") @ [[0.0, 1.0], [0.0, 0.0]] * 3
"""

# The class is the sign of the first input. None lies on a boundary of the models at the radii that the tests use.
X = np.stack([np.linspace(-1.99, 1.99, 200), np.tile([0.0, 1.0, 2.0, 3.0], 50)], 1).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)

QUICK_PLAN = "threats:\n- threat: main\n  protocol: pgd40"  # one step solves a linear model


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(MODELS)
    np.savez("points.npz", x=X, y=Y)
    with Path("points.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["<b>a", "b", "label"], *([*x, ["=no|", "yes<i>"][y]] for x, y in zip(X, Y, strict=True))]
        )
    return tmp_path


@pytest.fixture
def audit(cli, here):
    """Audit a model of MODELS on the points under ℓ∞ 0.5, into the folder `out`."""

    def run(model, *options, plan=QUICK_PLAN, out="out"):
        Path("plan.yaml").write_text(plan or "", encoding="utf-8")
        named = [f"models.py:{model}", *(["plan.yaml"] if plan else [])]
        return cli("audit", *named, "--data", "points.npz", "--eps", 0.5, "--out", out, *options)

    return run
