"""The public API as lines of text. `python tests/released_api.py` prints it for the package that Python imports."""

import dataclasses
import inspect

import typer

import mechfourier as mf
from mechfourier.cli.main import app

PACKAGES = ("data", "fourier", "outliers", "training")
MARKS = {
    inspect.Parameter.POSITIONAL_ONLY: "/",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.KEYWORD_ONLY: ":",
    inspect.Parameter.VAR_KEYWORD: "**",
}
LEGEND = """\
# What version 0.1.0 offers, as printed by released_api.py. A release may add lines, but never changes one.
# Parameters are in order: `/x` is positional only, `:x` keyword only, and `x=` optional. `.x` is a member or field.
# A command has its arguments in order, then its options. `--x:` takes a value."""


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # An exception's signature is built in.
        return []
    return [MARKS[p.kind] + p.name + ("" if p.default is p.empty else "=") for p in found if p.name != "self"]


def class_entries(name, kind):
    members = {key: value for base in reversed(kind.__mro__) for key, value in vars(base).items() if is_ours(base)}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields += getattr(kind, "_fields", ())
    public = [key for key in dict.fromkeys([*fields, *members]) if not key.startswith("_")]
    yield name, parameters(kind) + [f".{key}" for key in public]
    for key in public:
        if inspect.isroutine(getattr(kind, key, None)):
            yield f"{name}.{key}", parameters(getattr(kind, key))


def is_ours(kind):
    return kind.__module__.startswith("mechfourier.")


def command_entry(command):
    words = []
    for parameter in command.params:
        optional = "" if parameter.required else "="
        if parameter.param_type_name == "argument":
            words.append(f"/{parameter.name}{optional}")
        else:
            value = "" if parameter.is_flag else ":"
            words += [f"{flag}{value}{optional}" for flag in parameter.opts]
    return words


def offered():
    """For each public name and command, its words."""
    things = {f"mf.{name}": getattr(mf, name) for name in mf.__all__ if name not in PACKAGES}
    for package in PACKAGES:
        module = getattr(mf, package)
        things |= {f"mf.{package}.{name}": getattr(module, name) for name in module.__all__}
    entries = {}
    for name, thing in things.items():
        if inspect.isclass(thing):
            entries.update(class_entries(name, thing))
        else:
            entries[name] = parameters(thing) if callable(thing) else [f".{key}" for key in thing]
    for name, command in typer.main.get_command(app).commands.items():
        entries[f"mechfourier.{name}"] = command_entry(command)
    return entries


if __name__ == "__main__":
    print(LEGEND)
    entries = offered()
    for name, words in entries.items():  # What every result has stands once, under mf.Result.
        owner, _, member = name.rpartition(".")
        if owner != "mf.Result" and ".table" in entries.get(owner, ()) and entries.get(f"mf.Result.{member}") == words:
            continue
        if name != "mf.Result" and ".table" in words:
            words = [word for word in words if not (word.startswith(".") and word in entries["mf.Result"])]
        print(name, *words)
