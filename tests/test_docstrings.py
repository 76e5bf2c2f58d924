"""Every public name is documented, and the examples in docstrings run and print what they show."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import ironmargin as im

ROOT = Path(im.__file__).parent
MODULES = [
    pytest.param(
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"),
        marks=[pytest.mark.slow] if re.search(r"im\.(train|compare|audit)\(", text) else [],
    )
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in (text := path.read_text(encoding="utf-8"))
]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (im, im.losses, im.attacks, im.theory)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}


def arguments_in(docstring):
    section = re.search(r"^Args:\n((?: .*\n)*)", inspect.cleandoc(docstring or "") + "\n", re.M)
    entries = re.findall(r"^    (\w+(?:, \w+)*): \S", section[1] if section else "", re.M)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_its_result_and_an_example(name):
    value = PUBLIC[name]
    docstring = inspect.cleandoc(value.__doc__)
    examples = doctest.DocTestParser().get_examples(docstring.partition("\nExample:\n")[2])
    assert examples and not any(doctest.SKIP in example.options for example in examples)

    if inspect.isclass(value) and (issubclass(value, Exception) or "\nAttributes:\n" in docstring):
        return  # the library makes these, and its users only read them
    parameters = set(inspect.signature(value).parameters)
    inherited = set().union(*(arguments_in(base.__doc__) for base in getattr(value, "__mro__", ())[1:]))
    assert parameters - inherited <= arguments_in(docstring) <= parameters
    if inspect.isfunction(value) or issubclass(value, im.Objective | torch.nn.Module):
        assert "\nReturns:\n" in docstring


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    """An example sees only the names that docs/reference/python.md gives its reader."""
    monkeypatch.chdir(tmp_path)
    given = {"model": torch.nn.Linear(4, 3), "x": torch.rand(6, 4), "y": torch.arange(6) % 3}
    names = {"torch": torch, "im": im, **given}
    failed, attempted = doctest.testmod(import_module(name), globs=names, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed
