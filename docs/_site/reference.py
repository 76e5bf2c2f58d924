"""Writes the reference from the code. It replaces all that follows `<!-- generated: WHAT -->` in a page."""

import inspect
import re
from importlib import import_module
from types import NoneType
from typing import Annotated, Literal, get_args, get_origin

import typer
from sphinx.util import logging

import ironmargin as im
from ironmargin.cli.app import app as cli
from ironmargin.cli.train import FLAG_KEYS
from ironmargin.comparison.study import CompareConfig
from ironmargin.config.settings import DEFAULT_OBJECTIVE, SMALL_SET_OBJECTIVE, Config
from ironmargin.objectives import OBJECTIVES, option_names
from ironmargin.settings import Settings

# A name goes under the heading of the package that defines it.
HEADINGS = {
    "workflows": "Training and comparing",
    "comparison": "Training and comparing",
    "evaluation": "Measuring and proving",
    "certification": "Measuring and proving",
    "verification": "Measuring and proving",
    "auditing": "Measuring and proving",
    "reporting": "Measuring and proving",
    "threats": "Threats",
    "data": "Threats",
    "objectives": "Objectives",
    "losses": "Modules",
    "models": "Modules",
    "errors": "Errors",
}
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def python(module_name):
    module = import_module(module_name)
    found = {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}
    # Functions come first, and a base class before its subclasses.
    names = sorted(found, key=lambda name: (inspect.isclass(found[name]), bool(_bases(found[name])), name.lower()))
    if module is not im:
        names = [name for name in names if name not in im.__all__]  # described once, under its shortest name
        return f"```{{eval-rst}}\n.. automodule:: {module_name}\n```\n" + _entries(module, names)
    groups = {heading: [] for heading in HEADINGS.values()}
    for name in names:
        groups.setdefault(HEADINGS.get(found[name].__module__.split(".")[1], "More"), []).append(name)
    return "".join(f"\n## {heading}\n\n{_entries(module, group)}" for heading, group in groups.items())


def _entries(module, names):
    lines = [f".. currentmodule:: {module.__name__}", "", ".. autosummary::", "   :nosignatures:", ""]
    lines += [f"   {name}" for name in names]
    for name in names:
        value = getattr(module, name)
        if not inspect.isclass(value):
            lines += ["", f".. autofunction:: {name}"]
            continue
        # A result's constructor is ours to call. A subclass's overrides are described once, at the base class.
        is_result = "\nAttributes:" in inspect.getdoc(value)
        lines += ["", f".. autoclass:: {name}{'()' if is_result else ''}"]
        if members := _members(value):
            lines.append(f"   :members: {', '.join(members)}")
    return "```{eval-rst}\n" + "\n".join(lines) + "\n```\n"


def _bases(value):
    return [base for base in getattr(value, "__mro__", ())[1:] if base.__name__ in im.__all__]


def _members(kind):
    """The documented methods and properties that the class does not have from a public base."""
    public = _bases(kind) + [base for base in kind.__mro__ if not base.__module__.startswith("ironmargin")]
    return [
        name
        for name, member in inspect.getmembers(kind, lambda m: inspect.isroutine(m) or inspect.isdatadescriptor(m))
        if not name.startswith("_") and name != "of" and member.__doc__ and not any(hasattr(b, name) for b in public)
    ]


def commands():
    group = typer.main.get_command(cli)
    rows = [(f"[`{name}`](#ironmargin-{name})", each.help.splitlines()[0]) for name, each in group.commands.items()]
    sections = [_command(f"ironmargin {name}", command) for name, command in group.commands.items()]
    return "\n".join([_table(["Command", "What it does"], rows), *sections])


def _command(name, command):
    context = command.context_class(command, info_name=name)
    usage = " ".join([name, *command.collect_usage_pieces(context)])
    records = [record for parameter in command.params if (record := parameter.get_help_record(context))]
    rows = [(f"`{re.sub(r' +<.*>$', '', flag)}`", _escaped(text)) for flag, text in records]
    description = _escaped(inspect.cleandoc(command.help).replace("\b", ""))
    return f"## {name}\n\n{description}\n\n```text\n{usage}\n```\n\n" + _table(["Option", "Meaning"], rows)


def settings():
    sections, general = {}, {}
    for key, field in Config.model_fields.items():
        if isinstance(field.default, Settings):
            sections[key] = _section(f"{key}.", type(field.default), type(field.default).model_fields)
        elif key == "objective":
            sections[key] = _objective()
        else:
            general[key] = field
    sections["compare"] = _section("compare.", CompareConfig, CompareConfig.model_fields)
    tables = [f"## {name}\n\n{table}" for name, table in sections.items()]
    return "\n".join([*tables, f"## Outside the sections\n\n{_section('', Config, general)}"])


def _section(prefix, kind, fields):
    flags = {key: f" Flag: `--{name.replace('_', '-')}`." for name, key in FLAG_KEYS.items()}
    meanings, rows = _described(kind), []
    for key, field in fields.items():
        if key not in meanings:
            logging.getLogger(__name__).warning(f"Describe {key} under Attributes in the docstring of {kind.__name__}.")
        limits = [
            f"{sign} {bound:,}"
            for rule in field.metadata
            for name, sign in LIMITS.items()
            if (bound := getattr(rule, name, None)) is not None and bound < 2**32
        ]
        values = " ".join([_values(field.annotation), " and ".join(limits)]).strip()
        facts = f"Takes {values}. Default: {_default(field.default)}.{flags.get(prefix + key, '')}"
        rows.append((f"`{prefix}{key}`", f"{_escaped(meanings.get(key, ''))} <br>{facts}"))
    return _definitions(rows)


def _objective():
    """The options are the constructors' arguments."""
    common = option_names(im.Objective)
    meanings, defaults = _described(im.Objective), inspect.signature(im.Objective).parameters
    default = "`{name}` with a `label_smoothing` of {label_smoothing}".format(**DEFAULT_OBJECTIVE)
    default += ", or for [some small sets](../results.md#the-defaults) `{name}` with a `tau` of {tau}".format(
        **SMALL_SET_OBJECTIVE
    )
    rows = [("`objective.name`", f"A name from the next table. <br>Default: {default}. Flag: `--objective`.")]
    for key in common:
        rows.append(
            (f"`objective.{key}`", f"{_escaped(meanings[key])} <br>Default: {_default(defaults[key].default)}.")
        )
    own = []
    for name, kind in OBJECTIVES.items():
        parameters = inspect.signature(kind).parameters
        options = [f"`{key}` ({_default(parameters[key].default)})" for key in option_names(kind) if key not in common]
        own.append((f"{{py:class}}`{name} <ironmargin.{kind.__name__}>`", ", ".join(options)))
    return "\n".join(
        [
            "These are the constructors' defaults. The trainer chooses a [cheaper attack](../configuration.md), and an "
            "objective's `trainer_defaults` may change others.\n",
            _definitions(rows),
            _table(["Name", "Its own options, with their defaults"], own),
        ]
    )


def _described(kind):
    """What the class's docstring says of each argument or attribute."""
    entries = re.findall(r"^    (\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", inspect.getdoc(kind), re.M)
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def _values(annotation):
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(parts[0])
    if origin is Literal:
        return " or ".join(f"`{part}`" for part in parts)
    if origin in (tuple, list):
        return "a pair" if origin is tuple and ... not in parts else "a list"
    if parts and origin is not dict:
        return " or ".join(_values(part) for part in parts if part is not NoneType)
    return KINDS.get(origin or annotation, "a list or a mapping")


def _default(value):
    if value in (None, ()):
        return "unset"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _definitions(rows):
    return "".join(f"{term}\n: {meaning}\n\n" for term, meaning in rows)


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def _escaped(text, marks=r"[*<\[]"):
    """Plain text, in which only backticks are markup."""
    return re.sub(rf"(`[^`]*`)|({marks})", lambda found: found[1] or f"\\{found[2]}", text)


def fill(app, docname, source):
    if found := re.search(r"^<!-- generated: ([\w.]+) -->$", source[0], re.M):
        write = {"commands": commands, "settings": settings}.get(found[1])
        source[0] = source[0][: found.start()] + (write() if write else python(found[1]))


def read_as_plain_text(app, what, name, value, options, lines):
    """Docstrings are written for `help()`: an indented paragraph is a formula, and |x| is an absolute value."""
    # Napoleon would take all before a colon for a type, in a property's first line and under Returns.
    paragraphs, in_sections = [".. no type"] if what == "property" else [], False
    for paragraph in "\n".join(lines).split("\n\n"):
        in_sections = in_sections or bool(re.match(r"\w+:\n ", paragraph))
        if paragraph.startswith(" ") and not in_sections:
            paragraphs += [".. code-block:: text", paragraph]
        else:
            paragraphs.append(paragraph if ">>> " in paragraph else _escaped(paragraph, r"[*|]|_(?!\w)"))
    lines[:] = [":returns:" if line == "Returns:" else line for line in "\n\n".join(paragraphs).split("\n")]


def setup(app):
    app.connect("source-read", fill)
    app.connect("autodoc-process-docstring", read_as_plain_text, priority=400)  # before napoleon reads the sections
