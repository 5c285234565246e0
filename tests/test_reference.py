"""The API reference says what every argument does, and the manual's links to headings arrive."""

import importlib.util
import inspect
import re

import pytest

import mechfourier as mf
from tests.pages import PAGES, ROOT

_spec = importlib.util.spec_from_file_location("make_api", ROOT / "docs/make_api.py")
make_api = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(make_api)

# These openings give a default, or send the reader elsewhere, in place of saying what the argument is for.
EVASIONS = ("As in ", "As for ", "By default", "Likewise", "See ", "The same")


def faults(thing):
    """What is wrong with the way that a callable's docstring describes its arguments."""
    described = {name.lstrip("*"): text for name, text in make_api.described(thing).items()}
    arguments = [parameter.name for parameter in make_api.parameters(thing) or ()]
    if make_api.is_result(thing):
        # A result's fields are findings, and one may well be "The same" as the one before it.
        known = described | make_api.described(mf.Result)
        return [f"{name} is not described" for name in arguments if name not in known]
    found = [f"{name} is not described" for name in arguments if name not in described]
    found += [f"{name} does not say what it is for" for name, text in described.items() if text.startswith(EVASIONS)]
    if not inspect.isclass(thing):
        found += [f"{name} is no argument" for name in described if name not in arguments]
    return found


def public_callables():
    for name, thing in make_api.public().items():
        is_handed = any(thing is kind for kind in make_api.HANDED)
        if callable(thing) and name.startswith("mf.") and not is_handed:
            yield name, thing
        for key, member in make_api.members(thing).items():
            if callable(member) and not is_handed and thing is not mf.study.Tally:
                yield f"{name}.{key}", member


def test_every_public_argument_is_described():
    callables = dict(public_callables())
    assert {"mf.load", "mf.Problems", "mf.Problems.from_tokens", "mf.fourier.FourierLens.peaks"} <= set(callables)
    found = [f"{name}: {fault}" for name, thing in callables.items() for fault in faults(thing)]
    assert not found, "Mend these under Args: in the docstring, and run make api.\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["model: A model.", "*more: Further models, of which", "    each: is run."], []),
        (["model: A model."], ["more is not described"]),
        (["model: A model.", "*more: Likewise."], ["more does not say what it is for"]),
        (["model: As in `load`.", "*more: Further models."], ["model does not say what it is for"]),
        (["model: A model.", "*more: Further models.", "seed: Fixes the draws."], ["seed is no argument"]),
    ],
)
def test_a_gap_is_noticed(lines, expected):
    def analysis(model, *more):
        pass

    analysis.__doc__ = "Runs `model` and `more`.\n\nArgs:\n" + "\n".join(f"    {line}" for line in lines)
    assert faults(analysis) == expected


def test_every_name_has_a_section():
    sections = make_api.by_section(make_api.public())
    assert make_api.OTHER not in sections, "Add the module to SECTIONS in docs/make_api.py."


def test_every_link_to_a_heading_arrives():
    def text_of(page):
        return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)

    pages = {page: text_of(page) for page in [*PAGES, ROOT / "CHANGELOG.md"]}
    known = {page: set(make_api.anchors(re.findall(r"^#+ (.*)$", text, re.MULTILINE))) for page, text in pages.items()}
    for page, text in pages.items():
        for target, anchor in re.findall(r"\]\(((?!https?:)[^)#]*\.md|)#([^)]+)\)", text):
            other = (page.parent / target).resolve() if target else page
            assert anchor in known[other], f"{page.name} links to {target}#{anchor}"
