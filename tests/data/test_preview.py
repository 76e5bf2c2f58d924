import numpy as np
import pytest
import torch
from PIL import Image

from ironmargin.threats import Linf
from ironmargin.workflows.preview import _draw
from tests.data.helpers import put, write_folder


def cells(out, heading):
    (line,) = (line for line in out.splitlines() if line.startswith(heading))
    return line.removeprefix(heading).split()


def test_classes_meet_from_half_their_distance(cli, tmp_path):
    x = np.repeat(np.array([100, 116], np.uint8), 5)[:, None, None] * np.ones((6, 6), np.uint8)
    write_folder(tmp_path / "data", x, [0] * 5 + [1] * 5, ["$x^$", "[bold]"])
    result = cli(
        "preview", "--data", tmp_path / "data", "--radii", "8/255,7/255", "--examples", 2, "--out", tmp_path / "p.png"
    )
    assert cells(result.out, "Radius") == ["7/255", "8/255"]
    assert cells(result.out, "Meets another class") == ["0.0%", "100.0%"]
    with Image.open(tmp_path / "p.png") as picture:
        assert picture.width > picture.height > 200


def test_the_pictured_images_are_at_their_radius():
    x, other = torch.full((1, 3, 4, 4), 0.5), torch.ones(1, 3, 4, 4)
    figure = _draw(x, torch.randn_like(x), other, [Linf(0.1), Linf(0.2)], ["a"], ["b"])
    distances = [np.abs(axes.images[0].get_array() - 0.5).max() for axes in figure.axes]
    assert distances == pytest.approx([0, 0.1, 0.2, 0.1, 0.2, 0.5], abs=1e-6)


def test_a_table_shows_the_radius_in_each_columns_units(cli, tmp_path):
    put(tmp_path / "train.csv", "a,b,label\n0,1,x\n0,1,x\n10,1,y\n10,2,y\n")
    put(tmp_path / "test.csv", "a,b,label\n0,1,x\n")
    result = cli("preview", "--data", tmp_path, "--immutable", "b", "--radii", "0.5,1")
    assert (cells(result.out, "a"), cells(result.out, "b")) == (["±2.5", "±5"], ["fixed", "fixed"])
    assert cells(result.out, "Meets another class") == ["0.0%", "75.0%"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--data"),
        (["--data", "digits", "--radii", "8"], "8/255"),
        (["--data", "digits", "--radii", "small"], "not a number"),
        (["--data", "digits", "--out", "folder"], ".png"),
    ],
)
def test_a_mistake_gets_one_message(arguments, cause, cli):
    result = cli("preview", *arguments)
    assert result.code == 2 and cause in result.err


def test_rows_meet_only_in_a_row_that_could_exist(cli, tmp_path):
    put(tmp_path / "train.csv", "count,home,label\n" + "0,own,x\n1,own,y\n0,rent,z\n1,boat,z\n")
    put(tmp_path / "test.csv", "count,home,label\n0,own,x\n")
    options = ["--data", tmp_path, "--kind", "count=whole", "--radii", "1.5,2"]
    result = cli("preview", *options)
    assert "whole numbers, 0 to 1" in result.err and "3 categories" in result.err
    assert (cells(result.out, "count"), cells(result.out, "home")) == (["±0.75*", "±1"], ["fixed", "fixed"])
    assert cells(result.out, "Meets another class") == ["0.0%", "50.0%"]
    assert cells(cli("preview", *options, "--plain-ball").out, "Meets another class") == ["50.0%", "50.0%"]
    result = cli("preview", *options, "--categories", 1, "--column", "count=3,up")
    assert (cells(result.out, "count"), cells(result.out, "Meets another class")) == (["+3", "+3"], ["100.0%"] * 2)
