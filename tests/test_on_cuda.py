"""The commands give on a real GPU what they give on the CPU. tests/accelerator runs them on a simulated one."""

import json

import numpy as np
import pytest

import ironmargin as im

pytestmark = pytest.mark.cuda

EXAMPLES = 40


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Runs that were trained on the GPU, and the table of one."""
    folder, generator = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    rows = [
        f"{generator.normal(k):.2f},{generator.integers(9) + k},{'abc'[generator.integers(3)]},k{k}"
        for k in np.arange(300) % 3
    ]
    (folder / "table.csv").write_text("\n".join(["size,count,colour,label", *rows]))
    settings = {"training.epochs": 4, "threat.eps": 0.1, "device": "cuda", "evaluation.split": "none"}
    for name, model, data in (("cnn", "cnn", "digits"), ("mlp", "mlp", "digits"), ("table", "mlp", "table.csv")):
        source = folder / data if name == "table" else data
        im.train(settings, model, source, folder / name, progress=False, report=False)
    return folder


@pytest.fixture
def on_both(cli, tmp_path):
    def run(*arguments, out=True):
        for device in ("cpu", "cuda"):
            done = cli(*arguments, *(("--out", tmp_path / device) if out else ()), "--device", device, "--json")
            assert done.code == 0, done.err
            yield json.loads(done.out)

    return run


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("cnn", "--threat linf:0.125"),
        ("cnn", "--threat l2:0.6"),
        ("cnn", "--threat l1:2"),
        ("cnn", "--threat patch:1"),
        ("cnn", "--threat spatial:10,1"),
        ("table", "--eps 0.5 --categories 1"),
    ],
)
def test_evaluate(on_both, files, model, options):
    cpu, gpu = on_both("evaluate", files / model, "--limit", EXAMPLES, "--radii", "none", *options.split())
    assert gpu["hardware"] != cpu["hardware"]
    assert gpu["clean_accuracy"] == cpu["clean_accuracy"] > gpu["robust_accuracy"]
    assert gpu["robust_accuracy"] == pytest.approx(cpu["robust_accuracy"], abs=2.5 / EXAMPLES)  # other random starts


def test_evaluate_an_onnx_file(cli, on_both, files, tmp_path):
    pytest.importorskip("onnx2pytorch")
    file = tmp_path / "cnn.onnx"
    assert cli("export", files / "cnn", "--out", file).code == 0
    cpu, gpu = on_both("evaluate", file, "--data", "digits", "--eps", 0.125, "--limit", EXAMPLES, "--protocol", "pgd40")
    assert gpu["clean_accuracy"] == cpu["clean_accuracy"] > gpu["robust_accuracy"]
    assert gpu["robust_accuracy"] == pytest.approx(cpu["robust_accuracy"], abs=2.5 / EXAMPLES)


@pytest.mark.parametrize(
    ("model", "options", "slack"),
    [
        ("mlp", "--eps 0.04 --method crown", 0),
        ("cnn", "--eps 0.004 --method crown", 0),
        ("table", "--eps 0.1", 0),
        ("mlp", "--threat l2:0.1 --method smoothing --sigma 0.2 --draws 2000", 2.5 / EXAMPLES),
    ],
)
def test_certify(on_both, files, model, options, slack):
    cpu, gpu = on_both("certify", files / model, "--limit", EXAMPLES, *options.split())
    assert gpu["certified_accuracy"] == pytest.approx(cpu["certified_accuracy"], abs=slack)
    assert gpu["certified_accuracy"] > 0


def test_predict(on_both, files):
    cpu, gpu = on_both("predict", files / "table", files / "table.csv", out=False)
    assert [row["label"] for row in gpu["predictions"]] == [row["label"] for row in cpu["predictions"]]
