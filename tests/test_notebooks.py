"""The notebooks run at a reduced size, are stored with pictures, and are rebuilt by one command."""

import ast
import base64
import io
import os
import re
import shutil

import nbformat
import pytest
import torch
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image

from notebooks import build
from tests import planted_adder, tiny
from tests.conftest import need

NOTEBOOKS = sorted(build.FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# For each notebook: what replaces its parameters, and what of its story must still hold at that size.
REDUCED = {
    "1-tour": (
        {"PROBLEMS": 16, "TEXTS": 2, "CONTROLS": 1},
        "intact, peaks, ten = removed.table['loss']; assert peaks > 10 * ten; assert massive.dims == [507]",
    ),
    "2-fourier-features": (
        {"PROBLEMS": 12, "CONTROLS": 1},
        "assert {2, 2.5, 5} <= set(lens.peaks()['period']); assert (errors.errors['error'].dropna() % 10 == 0).all()",
    ),
    "3-outlier-dimensions": (
        {"MODEL": "outlier", "CANDIDATES": 2, "CONTROLS": 2},
        "assert found.dims[0] == 17",
    ),
    "4-composing-hooks": (
        {"PROBLEMS": 10, "CONTROLS": 1},
        "assert ours == theirs; assert shares['with the filter'] < 1e-3 < shares['without the filter']",
    ),
    "5-your-model-and-data": (
        {"PROBLEMS": 4, "VALUES": range(20)},
        "assert again.table.equals(lens.table); assert 'My model' in (folder / 'report.html').read_text('utf-8')",
    ),
    "6-untuned-model": (
        {"MODEL": "digits", "OPERANDS": range(10, 50), "SHOTS": 0, "PAIRS": 16, "LAYERS": [1, 2], "CONTROLS": 1},
        "assert 'through head 1.0 to' in circuit.summary(); assert effects.table['quantity'].nunique() == 2",
    ),
    "7-grokking": (
        {"STEPS": 400, "CONTROLS": 1},
        "assert run.table['train_accuracy'].iloc[-1] > 0.99; assert found.key_frequencies == run.key_frequencies",
    ),
    "8-quantisation": (
        {"MODEL": "massive", "TEXTS": 2, "CANDIDATES": 2, "CONTROLS": 1},
        "assert found.table['unevenness'].max() > 100; assert len(checked.table) == 3",
    ),
    "9-your-own-analysis": (
        {"PROBE_PROBLEMS": 96, "TEST_PROBLEMS": 8, "CONTROLS": 2},
        "assert again.table.equals(probes.table); assert probes.overview().set_index('feature').read['odd sum'] > 0.8",
    ),
}
RESET = "%reset -f\nimport gc; gc.freeze()"  # What outlives a notebook is set aside, as in conftest.py.


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs_of(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def pictures_in(notebook):
    encoded = [output.data["image/png"] for output in outputs_of(notebook) if "image/png" in output.get("data", ())]
    return [Image.open(io.BytesIO(base64.b64decode(picture))) for picture in encoded]


def whole_answer_adder():
    """The planted digit adder, which also writes the space before its answer and a new line after it."""
    model, tokenizer = planted_adder.digit_adder_parts()
    for position, dim, text in ((0, 68, " "), (3, 69, "\n")):
        model.transformer.wpe.weight[position, [dim, -3]] += torch.tensor([30.0, -30.0])
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(text), dim] = 1
    return model, tokenizer


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all, since the imports cost more than most notebooks. Its folder holds the tiny models."""
    folder = tmp_path_factory.mktemp("notebooks")
    models = {
        "massive": tiny.planted_super_weight(),
        "outlier": tiny.planted_outlier(""),
        "digits": whole_answer_adder(),
    }
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(folder / name)
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=folder, env=os.environ | {"PLOTLY_RENDERER": "plotly_mimetype"})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.real
@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_at_a_reduced_size_and_draws_interactive_figures(path, kernel):
    notebook, (sizes, check) = nbformat.read(path, 4), REDUCED[path.stem]
    stored = len(pictures_in(notebook))
    parameters, *rest = code_cells(notebook)
    smaller = new_code_cell("\n".join(f"{name} = {value!r}" for name, value in sizes.items()))
    notebook.cells = [new_code_cell(RESET), parameters, smaller, *rest, new_code_cell(check)]
    client = NotebookClient(notebook, km=kernel, timeout=None)
    try:
        outputs = outputs_of(client.execute())
    finally:
        client.kc.stop_channels()
    assert not any(output.output_type == "error" for output in outputs)  # A display that fails stops no cell.
    assert sum(build.PLOTLY in output.get("data", ()) for output in outputs) == stored


@each_notebook
def test_a_notebook_starts_with_the_parameters_that_the_test_reduces(path):
    first = code_cells(nbformat.read(path, 4))[0]
    assert first.metadata.tags == ["parameters"]
    assert set(REDUCED[path.stem][0]) <= {line.targets[0].id for line in ast.parse(first.source).body}


@each_notebook
def test_a_notebook_is_stored_with_small_pictures_and_nothing_of_the_machine(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "Run make notebooks."
    assert len(pictures_in(notebook)) >= 2
    assert path.stat().st_size < 500_000
    assert notebook.metadata == build.METADATA
    assert all(set(cell.metadata) <= {"tags"} for cell in notebook.cells)
    for output in outputs_of(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        data = output.get("data", {"text/plain": output.get("text")})
        assert set(data) <= {"text/plain", "text/html", "image/png"}
        text = data.get("text/plain", "") + data.get("text/html", "")
        assert not re.search(r"<script|\r|\dit/s|(?<![\w/])/(home|Users|root|tmp|var)/", text)


def test_notebooks_are_named_by_number_word_or_path():
    tour, grokking = build.FOLDER / "1-tour.ipynb", build.FOLDER / "7-grokking.ipynb"
    assert build.chosen([]) == NOTEBOOKS
    assert build.chosen(["1", "grokking", "1-tour", "7-grokking.ipynb", str(tour)]) == [tour, grokking]
    with pytest.raises(SystemExit, match=r"No notebook is called 'tor'\. There are: 1-tour"):
        build.main(["tor"])


NOISY = """
import sys
import plotly.graph_objects as go
from tqdm import tqdm

for number in tqdm(range(2)):
    print(number, flush=True)
go.Figure(go.Bar(y=[1], marker_color="#FF0000"), {"height": 300})
"""


@pytest.mark.slow
def test_building_turns_figures_into_pictures_and_drops_progress_bars(tmp_path):
    need(any(map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), "needs Chromium or Chrome")
    path = tmp_path / "noisy.ipynb"
    nbformat.write(new_notebook(cells=[new_code_cell(NOISY)]), path)
    build.main([str(path)])
    notebook = nbformat.read(path, 4)
    (cell,), (picture,) = notebook.cells, pictures_in(notebook)
    printed, figure = cell.outputs
    assert (cell.source, cell.metadata, printed.text) == (NOISY, {}, "0\n1\n")
    assert set(figure.data) == {"image/png", "text/plain"}
    assert picture.size == (build.WIDTH * build.SCALE, 300 * build.SCALE)
    red, green, _ = picture.convert("RGB").getpixel((picture.width // 2, picture.height // 2))
    assert red > 240 and green < 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"), [("1 / 0", "ZeroDivisionError"), ("import os; print(os.getcwd())", "shows the path")]
)
def test_a_build_that_fails_leaves_the_notebook_as_it_was(tmp_path, code, message):
    path = tmp_path / "faulty.ipynb"
    nbformat.write(new_notebook(cells=[new_code_cell(code)]), path)
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=message):
        build.main([str(path)])
    assert path.read_bytes() == before
