"""Writes api.md from the docstrings. Run it with `make api`; a test fails when the page is out of date."""

import inspect
from pathlib import Path

import mechfourier as mf

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("fourier", "outliers", "training", "data")


def signature(thing):
    try:
        found = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for name, p in found.parameters.items() if name != "self"]
    short = [p.replace(default=...) if len(repr(p.default)) > 40 else p for p in bare]
    return str(inspect.Signature(short)).replace("Ellipsis", "...")


def prose(thing):
    """A docstring, with its `Args:` and `Attributes:` as lists."""
    lines = []
    for line in inspect.cleandoc(thing.__doc__ or "").splitlines():
        if line.startswith(" " * 8):
            lines[-1] += " " + line.strip()
        elif line.startswith(" " * 4) and ": " in line:
            name, text = line.strip().split(": ", 1)
            lines.append(f"- `{name}`: {text}")
        elif line not in ("Args:", "Attributes:"):
            lines.append(line)
    return "\n".join(lines)


def entry(name, thing):
    if not callable(thing):
        return f"### `{name}`\n\n{', '.join(f'`{key}`' for key in thing)}"
    is_result = inspect.isclass(thing) and issubclass(thing, mf.Result)
    parts = [
        f"### `{name}`",
        *([] if is_result or not signature(thing) else [f"`{name}{signature(thing)}`"]),
        prose(thing),
    ]
    # Inherited methods are listed too, unless they are the ones that every result has.
    owners = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("mechfourier")]
    members = {
        key: value
        for kind in reversed(owners)
        if kind is thing or kind is not mf.Result
        for key, value in vars(kind).items()
    }
    methods = [
        f"- `.{key}{signature(value) if inspect.isfunction(value) else ''}`: {' '.join(prose(value).split())}"
        for key, value in members.items()
        if not key.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(methods)]))


def page():
    top = [name for name in mf.__all__ if name not in PACKAGES]
    parts = [
        "# API reference",
        "Made from the docstrings by `make api`. Only the names on this page are public.",
        "## `mf`",
    ]
    parts += [entry(f"mf.{name}", getattr(mf, name)) for name in top]
    for package in PACKAGES:
        module = getattr(mf, package)
        parts += [f"## `mf.{package}`", prose(module)]
        parts += [entry(f"mf.{package}.{name}", getattr(module, name)) for name in module.__all__ if name not in top]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
