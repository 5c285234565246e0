"""The manual's examples run, and the package works once installed."""

import json
import os
import re
import subprocess
import sys

import pytest

from mechfourier.cli import only
from tests.pages import PAGES, ROOT, examples, names_after
from tests.test_reference import make_api

# test_quantization_damage.py runs that page's, and checks what it finds.
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page.name != "quantization.md"]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.real
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    from mechfourier.models import families

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "_REGISTERED", {})
    assert "mf" in names_after(page)


def test_every_command_in_the_manual_parses():
    import shlex

    import typer

    from mechfourier.cli.main import app

    text = "\n".join(page.read_text(encoding="utf-8").replace("\\\n", " ") for page in PAGES)
    lines = re.findall(r"^(?:accelerate launch .*-m )?mechfourier (.*)$", text, re.MULTILINE)
    assert len(lines) > 15
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_says_which_question_each_analysis_answers():
    table = "\n".join(re.findall(r"^\|.*", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE))
    analyses = [name for name, own in make_api.public().items() if any(map(make_api.is_result, make_api.returned(own)))]
    assert len(analyses) > 40
    assert {name for name in analyses if f"`{name.removeprefix('mf.')}`" not in table} <= {"mf.load_result"}
    for command, names in re.findall(r"`(\w+) --only (\S+)`", table):
        assert set(names.split(",")) <= set(getattr(only, command.upper()).split(", "))


def test_the_api_reference_is_up_to_date():
    assert make_api.page() == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "Run make api."


# The installed command, with few draws and texts: the tests of real models check the same findings in full.
REDUCED_DEMO = """
import runpy
from dataclasses import replace
from functools import partial
import mechfourier as mf

task, texts = mf.addition(), mf.sample_texts()
mf.addition, mf.sample_texts = lambda: replace(task, test=task.test[:32]), lambda: texts[:8]
mf.ablate, mf.find_outliers = partial(mf.ablate, controls=1), partial(mf.find_outliers, candidates=2, controls=2)
runpy.run_path("site/bin/mechfourier", run_name="__main__")
"""


@pytest.mark.real
@pytest.mark.slow
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    python("-m", "build", "--outdir", tmp_path, ROOT)  # By way of the source archive, so no stale build is packed.
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", "import mechfourier; print(mechfourier.__file__)", **outside).startswith(str(tmp_path))
    results = json.loads(python("-c", REDUCED_DEMO, "demo", "--json", **outside))["results"]
    assert {2, 2.5, 5} <= {peak["period"] for peak in results["lens"]["table"]}
    assert results["outliers"]["table"][0]["dim"] in (308, 381)
    intact, low_both = results["ablation"]["table"][:2]
    assert intact["accuracy"] > 0.98 > 0.5 > low_both["accuracy"]
    assert (tmp_path / "out/demo/report.html").stat().st_size > 1e6
    assert (tmp_path / "site/mechfourier/py.typed").exists()
