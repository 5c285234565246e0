"""The files that a release saved keep opening."""

import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import mechfourier as mf
from mechfourier.core import storage

HERE = Path(__file__).parent


def arrays_in(content):
    """A safetensors file read by its specification: the header's length, the header, then the bytes."""
    types = {"F64": "<f8", "F32": "<f4", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    assert header.pop("__metadata__") == {"mechfourier_format": "1"}
    return {
        name: np.frombuffer(content[start:][slice(*entry["data_offsets"])], types[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in header.items()
    }


def assert_holds(value, saved, arrays):
    """Compare a loaded value with its description, and take each array that was compared out of `arrays`."""
    if isinstance(saved, list):
        for item, saved_item in zip(value, saved, strict=True):
            assert_holds(item, saved_item, arrays)
        return
    match saved:
        case {"result": [name, fields]}:
            assert type(value).__name__ == name
            for field, content in fields.items():
                assert_holds(getattr(value, field), content, arrays)
        case {"table": columns}:
            text = str(pd.Series(["text"]).dtype)  # Before version 3, pandas has no type of its own for text.
            wanted = [(name, text if dtype == "str" else dtype) for name, dtype, _ in columns]
            assert [(name, str(column.dtype)) for name, column in value.items()] == wanted
            for name, _, content in columns:
                assert_holds(value[name], content, arrays)
        case {"tensor": name}:
            np.testing.assert_array_equal(np.asarray(value), arrays.pop(name), strict=True)
        case {"complex": name}:
            np.testing.assert_array_equal(np.stack([value.real, value.imag], -1), arrays.pop(name), strict=True)
        case {"dict": pairs}:
            assert_holds(value.items(), pairs, arrays)
        case {"tuple": items}:
            assert isinstance(value, tuple)
            assert_holds(value, items, arrays)
        case {"float": "nan"}:
            assert math.isnan(value)
        case {"float": text}:
            assert value == float(text)
        case None:
            assert pd.isna(value)
        case _:
            assert value == saved


def test_results_saved_in_format_1_open_with_every_number_and_show_themselves(tmp_path):
    with zipfile.ZipFile(HERE / "results-format-1.zip") as archive:
        archive.extractall(tmp_path)
    paths = sorted(tmp_path.iterdir())
    assert len(paths) == 40
    for path in paths:
        result, arrays = mf.load_result(path), arrays_in(path.read_bytes())
        assert_holds(result, json.loads(arrays.pop("result.json").tobytes()), arrays)
        assert arrays == {}
        assert type(result).__name__ == path.stem
        assert result.summary()
        assert result.figures()
        assert all(figure.data for figure in result.figures())


def test_a_gap_in_a_column_of_text_stays_a_gap_in_every_version_of_pandas():
    column = storage._column(["low", float("nan")], "str")
    assert (column[0], column.isna().tolist()) == ("low", [False, True])
