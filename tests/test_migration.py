"""Results that were saved in format 1 open with every number, and show themselves.

One archive is from when that format was new, and one from the last release that wrote it.
"""

import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open

import mechfourier as mf
from mechfourier.core import storage
from mechfourier.core.changes import Change
from mechfourier.core.migration import CHANGES, from_format_1
from mechfourier.core.result import readable_overview

ARCHIVES = [Path(__file__).with_name(name) for name in ("results-format-1.zip", "results-format-1-late.zip")]
FILES = {name: archive for archive in ARCHIVES for name in zipfile.ZipFile(archive).namelist()}
WITHOUT_A_FIGURE = ("OutlierVerdict-1.safetensors", "OutlierVerdict-2.safetensors", "SuperWeights-1.safetensors")


def contents_of(data):
    """A file read by the specification of safetensors: the header's length, the header, then the bytes."""
    types = {"F64": "<f8", "F32": "<f4", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert header.pop("__metadata__") == {"mechfourier_format": "1"}
    arrays = {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], types[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }
    return json.loads(arrays.pop("result.json").tobytes()), arrays


def assert_holds(value, saved, arrays):
    """Compare a loaded value with its description, under the names that the migration gives."""
    match saved:
        case list():
            for item, saved_item in zip(value, saved, strict=True):
                assert_holds(item, saved_item, arrays)
        case {"result": [kind, parts]}:
            change = CHANGES.get(kind, Change())
            assert type(value).__name__ == kind
            for old, _, content in parts.pop("table")["table"]:
                if (new := change.columns.get(old, old)) and old not in change.retired:
                    assert_holds(value.table[new], content, arrays)
            for old, content in parts.items():
                if (new := change.fields.get(old, old)) and new not in change.rewritten and old not in change.retired:
                    assert_holds(getattr(value, new), content, arrays)
        case {"table": columns}:
            for name, _, content in columns:
                assert_holds(value[name], content, arrays)
        case {"tensor": name}:
            np.testing.assert_array_equal(np.asarray(value), arrays[name], strict=True)
        case {"complex": name}:
            np.testing.assert_array_equal(np.stack([value.real, value.imag], -1), arrays[name], strict=True)
        case {"dict": pairs}:
            assert_holds(list(value.items())[: len(pairs)], pairs, arrays)
        case {"tuple": items}:
            assert isinstance(value, tuple)
            assert_holds(value, items, arrays)
        case {"range": bounds}:
            assert value == range(*bounds)
        case {"float": "nan"} | None:
            assert pd.isna(value)
        case {"float": text}:
            assert value == float(text)
        case _:
            assert value == saved


def numbers_in(value):
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    match value:
        case pd.DataFrame():
            return numbers_in([column for _, column in value.select_dtypes(["number", "bool"]).items()])
        case dict():
            return numbers_in(list(value.values()))
        case list() | tuple():
            return set().union(*map(numbers_in, value))
        case torch.Tensor() | pd.Series() | float() | int():
            array = np.asarray(value)
            return {*array.real.ravel().tolist(), *array.imag.ravel().tolist()}
    return set()


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_format_1_opens_whole(name, tmp_path, monkeypatch):
    path = Path(zipfile.ZipFile(FILES[name]).extract(name, tmp_path))
    result, (description, arrays) = mf.load_result(path), contents_of(path.read_bytes())
    assert_holds(result, description, arrays)
    kept = numbers_in(result)
    assert [key for key, array in arrays.items() if not kept.issuperset(array[array == array].tolist())] == []

    assert "nan" not in result.summary().replace("%", " ").split()
    assert all(column.kind and column.sentence for column in readable_overview(result).columns)
    assert "<td" in result._repr_html_() or result.overview().empty
    figures = result.figures()
    assert figures or name in WITHOUT_A_FIGURE
    assert all(figure.data for figure in figures)
    monkeypatch.setattr(type(result), "figures", lambda _: figures)  # Drawing is the slow part.
    monkeypatch.setattr("mechfourier.report.page.get_plotlyjs", str)
    assert mf.Report(result).html().count("<figure>") == len(figures)

    again = result.save(tmp_path / "again")
    assert safe_open(again, "pt").metadata() == {"mechfourier_format": "2"}
    assert repr(mf.load_result(again)) == repr(result)


def test_old_p_values_get_the_verdicts_of_todays_rule():
    def verdicts(*rows):
        table = pd.DataFrame([(np.nan, 0), *rows], columns=["p_value", "damage_low"])
        saved = {"table": table, "draws": pd.DataFrame(), "notes": [], "provenance": {"controls": 19}}
        return from_format_1("Sweep", saved)["table"]["verdict"].tolist()

    assert verdicts((0.05, 1), (0.05, 1)) == ["untested", "found", "found"]
    assert verdicts((0.05, 1), (0.5, 1), (0.05, -1)) == ["untested", "undecided", "not found", "not found"]


def test_a_gap_in_a_column_of_text_stays_a_gap_in_every_version_of_pandas():
    column = storage._column(["low", float("nan")], "str")
    assert (column[0], column.isna().tolist()) == ("low", [False, True])
