"""Tables and figures for people to read."""

import math
import re
from html import unescape
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import mechfourier as mf
from mechfourier.core.reading import readable
from mechfourier.plots.spectra import spectrum_lines, spectrum_map


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("share", {0.003906: "0.4%", 0: "0.0%", 1: "100.0%", 0.9997: ">99.9%", 0.0001: "<0.1%", -1e-9: "0.0%"}),
        ("number", {6.3912: "6.39", 9.445e-15: "0.0000", 0.00123: "0.0012", 8140.3: "8,140", 9.996: "10.0"}),
        ("number", {math.nan: "", math.inf: "inf", 3e20: "3.00e+20"}),
        ("change", {0.25: "+0.250", -0.25: "-0.250", -1e-9: "0.0000", 0: "0"}),
        ("p_value", {9.445e-15: "<0.001", 0.05: "0.050", np.float32(0.05): "0.050", 0.0504: "0.051", 1: "1.000"}),
        ("ratio", {21.84: "21.8×"}),
        ("count", {3419: "3,419"}),
        ("label", {10 / 3: "3.333", 2048: "2048", 123456789.0: "123456789", "a\n\x1b[2J": r"a\n\x1b[2J", True: "yes"}),
        ("", {1e-5: "1e-05", 0.123456: "0.123"}),
    ],
)
def test_values_are_written_by_their_kind(kind, shown):
    table = pd.DataFrame({"x": list(shown)})
    assert readable(table, {"x": (kind, "")}).columns[0].cells == list(shown.values())


def test_a_class_describes_its_columns_and_the_table_keeps_every_digit(tmp_path):
    class Flips(mf.Result):
        glossary: ClassVar = {"flipped": ("share", "How many flip."), "survives": ("verdict", "Whether it holds.")}

        def summary(self):
            return "Half flip."

    row = {"layer": 3, "flipped": 0.51234567891, "flipped_low": 0.4, "flipped_high": 0.6, "rank": 2.5, "survives": True}
    result = Flips(table=pd.DataFrame([row]))
    page = re.sub("<style>.*?</style>", "", result._repr_html_(), flags=re.DOTALL)
    assert " ".join(unescape(re.sub("<[^>]*>", " ", page)).split()) == (
        "Half flip. layer survives flipped rank 3 yes 51.2% (40.0% to 60.0%) 2.50 layer: The layer, counting from 0. "
        "survives: Whether it holds. flipped: How many flip. Its interval is in brackets."
    )
    assert pd.read_csv(result.to_csv(tmp_path / "flips.csv")).to_dict("records") == [row]
    assert "first 40 of 1,000 rows" in Flips(table=pd.DataFrame([row] * 1000))._repr_html_()


@pytest.mark.parametrize("entry", [("percent", "No such kind."), "No kind at all."])
def test_a_wrong_description_is_refused_as_the_class_is_defined(entry):
    with pytest.raises(mf.InputError, match="flipped"):
        type("Flips", (mf.Result,), {"glossary": {"flipped": entry}})


def test_long_periods_can_be_told_apart_and_each_bin_lies_under_its_tick():
    periods = 520 / np.arange(1, 261)
    table = pd.DataFrame({"site": "mlp", "layer": 0, "period": periods, "magnitude": 1.0, "excess": 1.0})
    peaks = table[table["period"].isin([520, 10, 2])]
    heat, lines = spectrum_map(table, peaks, value="excess", title=""), spectrum_lines(table, peaks, title="")
    for axis in (heat.layout.xaxis, lines.layout.xaxis):
        ticks = dict(zip(axis.ticktext, axis.tickvals, strict=True))
        assert np.diff([ticks["520"], ticks["100"], ticks["50"]]).min() > 0.05 * np.ptp(axis.range)
    places = [ticks["520"], ticks["10"], ticks["2"]]
    assert np.searchsorted(heat.data[0].x, places).tolist() == [1, 52, 260]
    assert heat.data[1].x == pytest.approx(places)
    assert lines.data[1].x[peaks.index] == pytest.approx(places)
