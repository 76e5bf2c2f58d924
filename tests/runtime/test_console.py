"""Printing users' text, and printing in encodings that lack our symbols."""

import io
import json
import shutil
import sys

import pytest

import ironmargin as im
from ironmargin.cli.app import main
from ironmargin.runtime.console import printable
from tests.data.helpers import pictures, write_folder

CLASSES = ["\x1b[2Jclear", "défaut", "良性"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    write_folder(root / "images", *pictures(15), classes=CLASSES)
    settings = {"data": str(root / "images"), "model": "linear", "threat.eps": 0.01, "training.epochs": 1}
    im.train(settings | {"evaluation.split": "none"}, out=root / "run", progress=False)
    return root


def test_only_what_could_move_the_cursor_is_written_out():
    assert printable("a\tb\r\n\x1b[0m\x9b\u2028\u202e\udcff") == r"a\tb\r\n\x1b[0m\x9b\u2028\u202e\udcff"
    assert printable(r"C:\défaut\良性 1.png") == r"C:\défaut\良性 1.png"


def test_predict_prints_one_line_for_each_input(folder, tmp_path, cli):
    names = ["two\nlines.png", "a\ttab.png", "\x1b[31mred.png"]
    files = [shutil.copy(next(folder.rglob("*.png")), tmp_path / name) for name in names]
    lines = cli("predict", folder / "run", *files).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == [repr(str(file))[1:-1] for file in files]
    assert all(line.count("\t") == 2 and "\x1b" not in line for line in lines)
    predictions = json.loads(cli("predict", folder / "run", *files, "--json").out)["predictions"]
    assert [prediction["input"] for prediction in predictions] == list(map(str, files))


def test_a_message_holds_no_escape_code(cli):
    assert r"\x1b[2J.csv" in cli("train", "--data", "\x1b[2J.csv").err


def test_results_print_in_an_encoding_that_lacks_their_symbols(folder, monkeypatch):
    def printed(*arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        assert main([str(argument) for argument in arguments]) == 0
        return sys.stdout.buffer.getvalue().decode("cp1252")

    assert "linf 0.01" in printed("evaluate", folder / "run", "--protocol", "pgd40")
    predictions = printed("predict", folder / "run", folder / "images")
    assert r"\u826f\u6027" in predictions and "défaut" in predictions
    assert "--eps" in printed("train", "--help")


@pytest.mark.parametrize("command", ["train", "audit", "compare", "preview", "recipes"])
def test_usage_brackets_an_optional_argument_once(cli, command):
    usage = cli(command, "--help").out.splitlines()[0]
    assert usage.endswith("]") and "[[" not in usage
