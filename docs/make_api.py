"""Writes api.md from the docstrings. Run it with `make api`; a test fails when the page is out of date."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, get_args

import mechfourier as mf

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("fourier", "outliers", "study", "interventions", "training", "data")

# Each section takes the names that these modules and folders define. The longest match wins.
SECTIONS = {
    "Loading models": ["models"],
    "Problems and tasks": ["data.problems", "data.problem_files", "data.tasks"],
    "Texts, images, audio and counts": ["data"],
    "Scoring and reading a model": [
        "study.study",
        "study.shorthand",
        "study.sweep",
        "study.score",
        "engine.states",
        "core.options",
    ],
    "Writing an analysis": ["study", "engine", "interventions.controls", "models.backends", "models.readout"],
    "Interventions": ["interventions"],
    "Circuits": ["circuits", "fourier.addition"],
    "Whole analyses": ["suites", "overlap"],
    "The Fourier lens": ["fourier"],
    "Filters and steering": ["fourier.filters"],
    "Fitted planes": ["fourier.hidden.planes", "fourier.prompt_search"],
    "Embeddings and operands": ["fourier.hidden"],
    "Modular arithmetic": ["fourier.modular"],
    "Outlier dimensions": ["outliers"],
    "What outliers track": ["outliers.causes"],
    "Massive activations": ["outliers.massive", "interventions.weights"],
    "Quantisation": ["outliers.quantization", "interventions.quantization"],
    "Training": ["training"],
    "Results and reports": ["core", "report"],
    "Errors": ["core.errors"],
}
# The modules behind a model's parts, which no analysis needs.
ENGINE_ONLY = {"product", "tap", "unembedding"}
# A study hands you these. You do not build them, and their accessors are told in one line each.
HANDED = (
    mf.study.Batch,
    mf.study.Evidence,
    mf.study.Parts,
    mf.study.Readout,
    mf.study.Scores,
    mf.study.Spelling,
    mf.interventions.OnDirections,
)
OTHER = "Other names"

OPENING = """\
This page describes every public name, after `import mechfourier as mf`. `make api` makes it from the docstrings.
The [glossary](glossary.md) explains the words that it uses.

Most analyses return a result, which has all that [`mf.Result`](#mfresult) has. A result's own entry describes the
columns of its `table`, and lists what it adds. A class that is shown without `mf.` is only ever returned to you."""


class Docstring(NamedTuple):
    """A docstring's paragraphs, and the text for each name under its `Args:` or `Attributes:`."""

    prose: str
    described: dict[str, str]


def read(docstring):
    prose, *lists = re.split(r"^(?:Args|Attributes):$", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    items = re.findall(r"^ {4}(\**\w+): (.*(?:\n {8}.*)*)", "".join(lists), re.MULTILINE)
    return Docstring(prose.strip(), {name: " ".join(text.split()) for name, text in items})


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mechfourier.")


def is_result(thing):
    return inspect.isclass(thing) and issubclass(thing, mf.Result)


def owners(thing):
    """A class and those of our classes that it inherits from, except `Result`, whose members stand only once."""
    bases = reversed(getattr(thing, "__mro__", ()))
    return [kind for kind in bases if is_ours(kind) and (kind is thing or kind is not mf.Result)]


def members(thing):
    """A class's public methods and properties, but for those that stand in the entry of its base."""
    names = dict.fromkeys(name for kind in owners(thing) for name in vars(kind) if not name.startswith("_"))
    bases = [base for base in (mf.Intervention, mf.study.Sweep) if base in owners(thing) and base is not thing]
    elsewhere = {name for base in bases for name in vars(base)} | (ENGINE_ONLY if thing is mf.study.Parts else set())
    found = {name: getattr(thing, name) for name in names if name not in elsewhere - {"figure"}}
    return {name: value for name, value in found.items() if inspect.isroutine(value) or isinstance(value, property)}


def described(thing):
    """The text for each argument or field. A result also has the fields that it inherits."""
    sources = owners(thing) if is_result(thing) else [thing]
    return {name: text for source in sources for name, text in read(source.__doc__).described.items()}


def is_shown(argument):
    return argument != "self" and not argument.startswith("_")


def parameters(thing):
    try:
        return [parameter for name, parameter in inspect.signature(thing).parameters.items() if is_shown(name)]
    except (TypeError, ValueError):  # A property has no signature, and an exception's is built in.
        return None


def returned(thing):
    """The classes of ours that a function returns. Any private kind of intervention counts as its public base."""
    if not inspect.isfunction(thing):
        return []
    annotation = inspect.signature(thing).return_annotation
    kinds = [kind for kind in get_args(annotation) or [annotation] if inspect.isclass(kind) and is_ours(kind)]
    bases = (mf.fourier.Filter, mf.Intervention)
    return [next((base for base in bases if issubclass(kind, base)), kind) for kind in kinds]


def is_at_top(module, name):
    return name in mf.__all__ and getattr(mf, name) is getattr(module, name)


def public():
    """Everything that gets an entry, by its name."""
    things = {f"mf.{name}": getattr(mf, name) for name in mf.__all__ if name not in PACKAGES}
    for package in PACKAGES:
        module = getattr(mf, package)
        things |= {
            f"mf.{package}.{name}": getattr(module, name) for name in module.__all__ if not is_at_top(module, name)
        }
    unnamed = [kind for thing in things.values() for kind in returned(thing) if kind not in things.values()]
    return things | {kind.__name__: kind for kind in unnamed}


def section_of(name, thing):
    module = (thing.__module__ if is_ours(thing) else name).partition(".")[2]
    starts = {start: title for title, own in SECTIONS.items() for start in own if f"{module}.".startswith(f"{start}.")}
    return starts[max(starts, key=len)] if starts else OTHER


def by_section(things):
    """Each section's names: first the functions, then what you build, then the results."""

    def order(name):
        return is_result(things[name]), inspect.isclass(things[name]), name.count("."), name

    sections = {title: [] for title in [*SECTIONS, OTHER]}
    for name in sorted(things, key=order):
        sections[section_of(name, things[name])].append(name)
    return {title: names for title, names in sections.items() if names}


def anchors(headings):
    """The anchor of each heading in turn, as a repository's page makes it. A repeated one gets a number."""
    seen = Counter()
    for heading in headings:
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def signature(thing):
    if (found := parameters(thing)) is None:
        return ""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found]
    short = [parameter.replace(default=...) if len(repr(parameter.default)) > 40 else parameter for parameter in bare]
    return str(inspect.Signature(short)).replace("Ellipsis", "...")


def bullets(thing, indent=""):
    return [f"{indent}- `{name}`: {text}" for name, text in described(thing).items()]


def entry(name, thing, links):
    if not callable(thing):
        is_plain = isinstance(thing, str) or not isinstance(thing, Iterable)
        return f"### `{name}`\n\n{', '.join(f'`{key}`' for key in ([thing] if is_plain else thing))}"
    parts = [f"### `{name}`"]
    if name.startswith("mf.") and not is_result(thing) and thing not in HANDED and signature(thing):
        parts.append(f"`{name}{signature(thing)}`")
    parts += [read(thing.__doc__).prose, "\n".join(bullets(thing))]
    if kinds := returned(thing):
        parts.append(f"Returns {' or '.join(links[kind] for kind in kinds)}.")
    methods = []
    for key, member in members(thing).items():
        if member.__doc__:
            methods.append(f"- `.{key}{signature(member)}`: {' '.join(read(member.__doc__).prose.split())}")
            methods += bullets(member, "  ")
    if methods:
        parts += ["Methods and properties:", "\n".join(methods)]
    return "\n\n".join(filter(None, parts))


def page():
    things = public()
    sections = by_section(things)
    headings = [heading for title, names in sections.items() for heading in (title, *names)]
    anchor = dict(zip(headings, anchors(headings), strict=True))
    links = {thing: f"[`{name}`](#{anchor[name]})" for name, thing in things.items() if inspect.isclass(thing)}

    contents = ["| Section | What you call |", "| --- | --- |"]
    for title, names in sections.items():
        called = [name for name in names if name.startswith("mf.") and not is_result(things[name])]
        listed = ", ".join(f"[`{name.removeprefix('mf.')}`](#{anchor[name]})" for name in called)
        contents.append(f"| [{title}](#{anchor[title]}) | {listed} |")
    parts = ["# API reference", OPENING, "\n".join(contents)]
    for title, names in sections.items():
        parts += [f"## {title}", *(entry(name, things[name], links) for name in names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
