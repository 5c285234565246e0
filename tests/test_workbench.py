"""Our analyses have no powers that a user lacks."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "mechfourier"
ROOMS = ("fourier", "outliers", "circuits")
ANALYSES = [PACKAGE / "overlap.py", *(file for room in ROOMS for file in (PACKAGE / room).rglob("*.py"))]
FREE = ("fourier", "outliers", "core", "plots")
OF_CIRCUITS = ("trace", "Trace", "trace_edges", "Edges")
PUBLIC = ("mechfourier.study", "mechfourier.interventions", "mechfourier.data")


def private_uses(source, free=FREE):
    """The names that some code imports from behind the public packages, or reaches for inside a study."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names if alias.name.startswith("mechfourier")]
        elif isinstance(node, ast.ImportFrom) and node.level:
            found.append("a relative import")
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("mechfourier"):
            offered = import_module(node.module).__all__ if node.module in PUBLIC else ()
            if (room := node.module.removeprefix("mechfourier.").partition(".")[0]) not in free:
                offered = OF_CIRCUITS if room == "circuits" else offered
                found += [alias.name for alias in node.names if alias.name not in offered]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            owner = ast.unparse(node.value).rpartition(".")[2]
            found += [node.attr] * (owner in ("study", "parts", "batch", "evidence", "draws", "choosing", "testing"))
    return found


def test_the_analyses_use_only_public_names():
    assert len(ANALYSES) > 50
    for file in ANALYSES:
        own_room = file.relative_to(PACKAGE).parts[0]
        assert private_uses(file.read_text(encoding="utf-8"), (*FREE, own_room)) == [], file


@pytest.mark.parametrize(
    "line",
    [
        "from mechfourier.engine.scoring import score",
        "from mechfourier.study.weighing import Weighing",
        "from mechfourier.study import rows",
        "from mechfourier.circuits.pairs import lined_up",
        "from mechfourier import engine",
        "import mechfourier.models",
        "self.study._rows",
    ],
)
def test_a_private_use_is_noticed(line):
    assert private_uses(line)
