"""What holds for every kind of result: saving, figures, and the report."""

import csv
import os
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import mechfourier as mf
from mechfourier.core.result import readable_overview
from mechfourier.plots.charts import error_histogram
from mechfourier.report.saved import our_kinds
from tests.conftest import need
from tests.everything import HOSTILE, one_of_each


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return one_of_each(tmp_path_factory.mktemp("results"))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) or isinstance(theirs, float)
    if is_dataclass(ours):
        for field in fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True, check_column_type=False)
    elif isinstance(ours, torch.Tensor):
        assert not theirs.requires_grad
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs or (ours != ours and theirs != theirs)


def test_every_kind_of_result_saves_and_loads_whole(results, tmp_path):
    assert {type(result) for result in results} == {kind for kind in our_kinds() if kind.title != mf.Result.title}
    for number, result in enumerate(results):
        loaded = mf.load_result(result.save(tmp_path / f"{number}.safetensors"))
        assert_same(loaded, result)
        assert repr(loaded) == repr(result)
        assert len(repr(result)) < 1200
        assert "versions" in loaded.provenance


def test_no_two_of_our_classes_share_the_name_that_identifies_them_in_a_file():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    known = set(our_kinds())
    assert {kind for kind in descendants(mf.Result) if kind.__module__.startswith("mechfourier.")} == known


def test_control_always_names_a_kind_of_draw_and_its_accuracy_is_a_share(results):
    tables = [own for result in results for own in vars(result).values() if isinstance(own, pd.DataFrame)]
    kinds = pd.concat(table["control"].dropna() for table in tables if "control" in table)
    assert {type(kind) for kind in kinds} == {str}
    assert pd.concat(table["control_accuracy"].dropna() for table in tables if "control_accuracy" in table).max() <= 1


def test_every_column_that_is_shown_has_a_sentence(results):
    columns = [(result.title, column) for result in results for column in readable_overview(result).columns]
    assert [(title, column.heading) for title, column in columns if not (column.kind and column.sentence)] == []


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_saved_files_follow_the_umask(tmp_path, umask):
    curves, before = mf.training.learning_curves("gpt2-addition"), os.umask(umask)
    try:
        paths = [curves.save(tmp_path / "new/a"), curves.to_csv(tmp_path / "b"), mf.Report(curves).save(tmp_path / "c")]
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o666 & ~umask}


@pytest.mark.slow
def test_a_fresh_process_knows_every_kind_of_result(results):
    script = "from mechfourier.report.saved import our_kinds; print(*(kind.__name__ for kind in our_kinds()))"
    known = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {type(result).__name__ for result in results} <= set(known)


def test_saving_spares_an_earlier_file_and_loading_explains_a_wrong_one(results, tmp_path):
    path = results[0].save(tmp_path / "a")
    with pytest.raises(mf.InputError, match="already exists"):
        results[1].save(path)
    assert type(mf.load_result(results[1].save(path, force=True))) is type(results[1])
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(mf.InputError, match="damaged"):
        mf.load_result(path)
    save_file({}, path, metadata={"mechfourier_format": "99"})
    with pytest.raises(mf.InputError, match="Upgrade"):
        mf.load_result(path)


def test_a_histogram_of_errors_counts_those_that_it_does_not_show():
    figure = error_histogram(pd.DataFrame({"error": [0, 1, -2] * 30 + [900, None, None]}), title="Errors")
    assert figure.layout.title.text == "Errors (and 2 with no number and 1 farther off)"


def test_text_stays_text(results, tmp_path):
    for result in results:
        assert "<script" not in result._repr_html_()
    score = next(result for result in results if "prompt" in result.table)
    with score.to_csv(tmp_path / "score.csv").open() as file:
        assert next(csv.DictReader(file))["prompt"].startswith(f"'{HOSTILE}")


@pytest.fixture(scope="module")
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(path, "needs Chromium or Chrome on the PATH")
    return path


OVERFLOWING = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const scrolls = all("html, .mf-table, td, pre").filter(box => box.scrollWidth > box.clientWidth + 1);
    const clipped = all("figure .main-svg, .gtitle, .legend, .cbaxis, .cbtitleunshift").filter(part => {
        const box = part.getBoundingClientRect(), frame = part.closest("figure").getBoundingClientRect();
        return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 1);
    });
    const covering = all(".legend").filter(legend => {
        const title = legend.closest("figure").querySelector(".gtitle")?.getBoundingClientRect();
        const box = legend.getBoundingClientRect();
        return title && box.top < title.bottom - 1 && box.left < title.right;
    });
    const name = part => `${part.closest("section")?.querySelector("h2").textContent}: ${part.classList}`;
    return [...scrolls, ...clipped, ...covering].map(name);
}"""


@pytest.mark.slow
def test_the_report_draws_every_plot_offline_and_fits_a_desk_and_a_phone(results, chromium, tmp_path):
    from playwright.sync_api import sync_playwright

    path, problems = mf.Report(results, title=HOSTILE).save(tmp_path / "report.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(path.as_uri(), timeout=180_000)
        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_selector(f"body[data-fitted='{width}']", timeout=180_000)
            assert page.evaluate(OVERFLOWING) == [], width
            assert page.locator("thead:visible").count() == page.locator("thead").count() or width == 400
        blank = page.locator(".plotly-graph-div:not(:has(.trace, .hm)) .gtitle").all_text_contents()
        titles = page.locator(".gtitle").all_text_contents()
        assert page.locator("h1").text_content() == HOSTILE
    assert problems == []
    assert len(titles) == sum(len(result.figures()) for result in results)
    assert blank == []
    assert any(HOSTILE in title for title in titles)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")])
def test_figures_export(results, chromium, tmp_path, suffix, start):
    assert results[2].save_figure(tmp_path / f"figure.{suffix}").read_bytes().startswith(start)


def test_kaleido_1_is_refused_beside_a_plotly_that_it_cannot_draw_for(results, tmp_path, monkeypatch):
    monkeypatch.setattr("mechfourier.core.result.import_extra", lambda *_: None)
    monkeypatch.setattr("mechfourier.core.result.installed", {"kaleido": (1, 5), "plotly": (5, 24)}.get)
    with pytest.raises(mf.InputError, match="Upgrade plotly"):
        results[2].save_figure(tmp_path / "figure.png")
    assert not list(tmp_path.iterdir())
