"""The public interface as plain values. Run against a release, this prints the file that pins it."""

import dataclasses
import inspect
import json
from importlib import import_module

import typer

from ironmargin.cli.app import app

MODULES = ("ironmargin", "ironmargin.losses", "ironmargin.attacks", "ironmargin.theory")


def _parameters(function):
    """Each as "name", or "name=default". Those that can be given by position are listed apart, in order."""
    described = {"positional": [], "keyword": []}
    for parameter in inspect.signature(function).parameters.values():
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        name = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, parameter.name)
        kind = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else "positional"
        described[kind].append(name if parameter.default is parameter.empty else f"{name}={default}")
    return described


def _members(cls):
    """What the class has from this package, as opposed to torch or Python."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ironmargin")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_") or name == "__call__"}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def names():
    """Every public name and member, with its parameters if it can be called."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # Users make neither results nor errors, so those constructors are not part of the interface.
            skipped = name == "Evaluation" or (isinstance(value, type) and issubclass(value, Exception | dict))
            found[path] = _parameters(value) if callable(value) and not skipped else None
            for member in _members(value) if isinstance(value, type) else ():
                method = getattr(value, member, None)
                found[f"{path}.{member}"] = (
                    _parameters(method) if inspect.isroutine(method) and callable(method) else None
                )
    return found


def commands():
    """Each command's arguments by position and flags by name, with their defaults."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            facts = {"required": each.required, "default": None if each.required else str(each.default)}
            if each in arguments:
                found[f"{name} argument {arguments.index(each) + 1}"] = facts
            else:
                facts |= {"takes_a_value": not each.is_flag, "repeats": each.multiple}
                found |= {f"{name} {flag}": facts for flag in (*each.opts, *each.secondary_opts)}
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (names() | commands()).items())
    print("{\n" + ",\n".join(lines) + "\n}")
