"""The script that writes the results page. Its runs take hours, so only their commands and its writing are tested."""

import inspect
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import typer

from mechfourier.cli.main import app


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "docs")
    return import_module("make_results")


def test_every_command_parses_and_some_row_reads_it(script):
    for command in script.runs.COMMANDS.values():
        name, *arguments = shlex.split(command)
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    read = {name for function in script.row_functions() for name in inspect.signature(function).parameters}
    assert read == {name.replace("-", "_") for name in script.runs.COMMANDS}


def test_only_the_last_cells_of_the_named_row_change(script):
    page = "text\n| A | paper | old | old |\n| A too | paper | old | old |\n"
    assert script.with_rows(page, [("A", "new", "found")]) == page.replace("old | old", "new | found", 1)
    with pytest.raises(SystemExit, match="0 rows for 'B'"):
        script.with_rows(page, [("B", "new")])
