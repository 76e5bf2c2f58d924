"""The README and the docs say only what the product does."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

from ironmargin.cli.app import app
from ironmargin.config import recipes
from ironmargin.config.settings import Config, nested, parse_config
from ironmargin.runs.yaml_files import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages):
    found = re.findall(rf"(<!-- not run -->\n)?^```(?:{languages})\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for skipped, code in found if not skipped]


def pages_with(languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, languages)], ids=lambda p: p.name)


def commands(page):
    """The arguments of each `ironmargin` command in the page's shell blocks."""
    for line in "".join(blocks(page, "sh|bash|console|shell")).replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|[/$]\s?|-m )ironmargin (.*)", line):
            yield shlex.split(re.split(r" [|>] ", found[1])[0], comments=True)


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    if "<!-- given: model, x, y -->" in page.read_text():
        namespace |= {"model": torch.nn.Linear(4, 3), "x": torch.rand(6, 4), "y": torch.arange(6) % 3}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_commands_parse(page):
    group = typer.main.get_command(app)
    for name, *arguments in commands(page):
        command = group.commands[name]
        while hasattr(command, "commands") and arguments[:1] and arguments[0] in command.commands:
            command = command.commands[arguments.pop(0)]
        given = command.make_context(name, arguments).params
        if name == "train" and given["recipe"] and not given["recipe"].endswith(".yaml"):
            assert given["recipe"] in recipes.names()


def test_the_readmes_commands_run(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shorter = {"train": ["--epochs", 1, "--set", "evaluation.limit=20"], "evaluate": ["--limit", 2]}
    runnable = [command for command in commands(ROOT / "README.md") if "digits" in " ".join(command)]
    assert runnable
    for command in runnable:
        assert cli(*command, *shorter.get(command[0], [])).code == 0


def test_the_configuration_page_is_valid_and_whole():
    page = ROOT / "docs" / "configuration.md"
    (example,) = blocks(page, "yaml")
    assert parse_config(nested(parse_yaml(example, page.name))).training.epochs == 30
    for section in ("training", "validation", "threat"):
        for key in Config.model_fields[section].annotation.model_fields:
            assert f"`{key}`" in page.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
