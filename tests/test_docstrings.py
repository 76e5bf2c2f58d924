"""The examples in docstrings run, and print what they show."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest
import torch

import ironmargin as im

ROOT = Path(im.__file__).parent
MODULES = [
    pytest.param(
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"),
        marks=[pytest.mark.slow] if "im.train(" in text or "im.compare(" in text else [],
    )
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in (text := path.read_text())
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"model": torch.nn.Linear(4, 3), "x": torch.rand(6, 4), "y": torch.arange(6) % 3}
    failed, attempted = doctest.testmod(
        import_module(name), extraglobs={"torch": torch, "im": im, **given}, optionflags=doctest.ELLIPSIS
    )
    assert attempted and not failed
