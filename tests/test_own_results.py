"""A user's own class of result."""

import csv
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import mechfourier as mf
from tests import tiny

TABLE = pd.DataFrame({"layer": [0, 1], "effect": [0.25, 0.5]})


@pytest.fixture(autouse=True)
def _forget_the_classes_of_each_test(monkeypatch):
    from mechfourier.core import kinds
    from mechfourier.report.saved import our_kinds

    our_kinds()
    monkeypatch.setattr(kinds, "_DEFINED", list(kinds._DEFINED))


@pytest.fixture(scope="module")
def damage():
    return mf.outliers.dim_damage(tiny.loaded("bert"), tiny.texts(4), [3], controls=1)


def run_cell(name, body="pass", decorator="", module="__main__"):
    """Define a class as a notebook's cell does."""
    names = {"__name__": module, "mf": mf, "dataclass": dataclass}
    exec(f"{decorator}\nclass {name}(mf.Result):\n    {body}", names)
    return names[name]


def saved_by_the_release(path, name, provenance=(), **fields):
    """Version 0.1.0 named a user's class by its name alone."""
    table = {"table": [["effect", "float64", {"tensor": "0"}]]}
    content = {"table": table, "provenance": {"dict": list(provenance)}, "notes": [], **fields}
    description = bytearray(json.dumps({"result": [name, content]}).encode())
    tensors = {"0": torch.tensor([0.25]).double(), "result.json": torch.frombuffer(description, dtype=torch.uint8)}
    save_file(tensors, path, metadata={"mechfourier_format": "1"})
    return path


@pytest.mark.parametrize("decorator", ["", "@dataclass(frozen=True)", "@dataclass(frozen=True, slots=True)"])
@pytest.mark.parametrize("name", ["Damage", "Result", "Mine"])
def test_it_saves_loads_and_joins_a_report_and_ours_stay_ours(damage, tmp_path, name, decorator):
    first = run_cell(name, decorator=decorator)
    path = first(table=TABLE, provenance=damage.provenance).save(tmp_path / "mine")
    second = run_cell(name, decorator=decorator)
    mine, ours = mf.load_result(path), mf.load_result(damage.save(tmp_path / "ours"))
    assert (type(mine), type(ours)) == (second, mf.outliers.Damage)
    pd.testing.assert_frame_equal(mine.table, TABLE)
    page = mf.Report([mine, first(table=TABLE)]).html()
    assert f">{name} (1)</h2>" in page
    assert ">0.250</td>" in page


def test_namesakes_in_two_modules_keep_their_own_files(tmp_path):
    kinds = [run_cell("Mine", module=module) for module in ("first", "second")]
    paths = [kind(table=TABLE, provenance={}).save(tmp_path / kind.__module__) for kind in kinds]
    assert [type(mf.load_result(path)) for path in paths] == kinds
    with pytest.raises(mf.InputError, match="first:Mine and second:Mine"):
        mf.load_result(saved_by_the_release(tmp_path / "old", "Mine"))


def test_a_class_may_move_but_its_file_never_passes_for_ours(damage, tmp_path):
    from mechfourier.core import kinds

    path = run_cell("Damage")(table=damage.table, provenance=damage.provenance).save(tmp_path / "mine")
    kinds._DEFINED.pop()  # As in a new process.
    with pytest.raises(mf.InputError, match="__main__:Damage, which is not defined here"):
        mf.load_result(path)
    moved = run_cell("Damage", module="lab.results")
    assert type(mf.load_result(path)) is moved


@pytest.mark.parametrize("name", ["Damage", "Mine"])
@pytest.mark.parametrize("provenance", [[], [["versions", "copied from one of ours"]]])
@pytest.mark.parametrize("fields", [{}, {"dims": [3]}])
def test_its_files_from_the_release_still_open(tmp_path, name, provenance, fields):
    kind = run_cell(name, "dims: list" if fields else "pass", "@dataclass(frozen=True, kw_only=True)")
    loaded = mf.load_result(saved_by_the_release(tmp_path / "old", name, provenance, **fields))
    assert type(loaded) is kind
    assert loaded.table["effect"].tolist() == [0.25]


def test_a_field_that_the_file_lacks_is_named(tmp_path):
    path = run_cell("Mine")(table=TABLE, provenance={}).save(tmp_path / "mine")
    changed = run_cell("Mine", "extra: int", "@dataclass(frozen=True)")
    with pytest.raises(mf.InputError, match=rf"{changed.__name__} in the fields \['extra'\]"):
        mf.load_result(path)


def test_what_people_keep_in_a_result_comes_back(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Mine(mf.Result):
        kept: dict
        count: int = field(init=False, default=3)

    rows = TABLE.assign(size=pd.cut([1, 9], 2), when=pd.to_datetime(["2025-01-02", None]), name=["b", "a"])
    tables = {
        "types": rows,
        "filtered": rows[1:],
        "two levels": rows.set_index(["name", "layer"]),
        "repeated names": pd.concat([TABLE, TABLE + 1], axis="columns"),
        "aggregated": rows.groupby("name").agg({"effect": ["min", "max"]}),
        "pivoted": rows.pivot(index="name", columns="layer", values="effect").rename_axis(columns=None),
    }
    facts = {"file": Path("data.csv"), "seeds": range(3), "sites": {"mlp"}, (1, 2): np.float32(0.5)}
    others = {"array": np.eye(2)[::-1], "series": rows["effect"], "tensor": torch.ones(2, requires_grad=True)}
    loaded = mf.load_result(Mine(table=TABLE, provenance=facts, kept=tables | others).save(tmp_path / "mine"))
    for name, table in tables.items():
        pd.testing.assert_frame_equal(loaded.kept[name], table, check_index_type=False)
        assert "<td" in mf.Result(table=table)._repr_html_()
    np.testing.assert_array_equal(loaded.kept["array"], others["array"], strict=True)
    pd.testing.assert_series_equal(loaded.kept["series"], others["series"])
    assert (loaded.provenance, loaded.count, loaded.kept["tensor"].tolist()) == (facts, 3, [1, 1])
    assert "data.csv" in mf.Report(loaded).html()


def test_the_labels_that_groupby_leaves_in_the_index_are_kept(tmp_path):
    result = run_cell("Mine")(table=TABLE.assign(layer=[4, 7]).groupby("layer").mean(), provenance={})
    assert mf.load_result(result.save(tmp_path / "mine")).table.index.tolist() == [4, 7]
    with result.to_csv(tmp_path / "mine.csv").open() as file:
        assert [row["layer"] for row in csv.DictReader(file)] == ["4", "7"]
    assert ">7</td>" in result._repr_html_()


def test_what_could_not_be_loaded_is_refused_when_saving(tmp_path):
    @dataclass
    class Settings:
        rate: float

    with pytest.raises(mf.InputError, match="holds a Settings"):
        run_cell("Mine")(table=TABLE, provenance={"settings": Settings(0.1)}).save(tmp_path / "mine")
    assert list(tmp_path.iterdir()) == []
