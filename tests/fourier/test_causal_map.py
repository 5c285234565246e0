"""Removing one period at a time, and which periods are followed up."""

import math

import pytest
import torch

import mechfourier as mf
from mechfourier import fourier
from mechfourier.fourier.readout.final import tracking_waves
from tests import tiny
from tests.fourier.planted import CONSTANT, UNUSED, circle, quiet_copier

LAST = {"sites": "resid", "layers": 1}


def test_the_map_points_at_the_planted_module_and_residues():
    model, problems = quiet_copier(2, 5, 60, size=60)
    found = fourier.causal_map(model, problems)
    real, controls = found.table.query("not random"), found.table.query("random")
    assert real["period"].unique().tolist() == [2, 5, 60]
    assert (found.provenance["chosen_on"], found.provenance["examples"]) == (30, 30)
    hurt = real[real["damage"] > 0.01]
    assert set(zip(hurt["site"], hurt["layer"].fillna(-1), strict=True)) == {("all", -1), ("mlp", 1)}
    assert controls["damage"].abs().max() < 1e-3
    assert controls.groupby("component").size().tolist() == [7, 7]
    tested = real.dropna(subset="p_value")
    assert tested[["p_value", "verdict"]].to_numpy().tolist() == [[0.05, "found"]] * 4
    assert tested.query("site != 'all'")[["period", "site", "layer"]].to_numpy().tolist() == [[60, "mlp", 1]]
    assert found.draws.groupby(["component", "site", "control"]).size().value_counts().to_dict() == {19: 8, 1: 4}
    assert real.query("period == 5 and site == 'all'")["accuracy_mod_2"].item() == 1
    assert found.residues.query("period == 60 and site == 'all' and residue == 0")["share"].item() == 1


def test_of_many_waves_only_those_that_cost_most_on_other_problems_are_tested(monkeypatch):
    model, problems = quiet_copier(2, 5, 60, size=60)
    monkeypatch.setattr("mechfourier.fourier.filters.causal._MOST_TESTED", 1)
    found = fourier.causal_map(model, problems[1::3], validation=problems[::3], sites="mlp", layers=1)
    table = found.table.query("site == 'all' and not random").sort_values("damage", ascending=False)
    assert table["verdict"].tolist() == ["found", "untested", "untested"]
    assert (table["draws"].max(), "Give periods=" in found.notes[-1]) == (19, True)


def test_only_the_given_sites_and_layers_are_mapped():
    model, problems = tiny.loaded("gpt2"), tiny.problems(6)
    table = fourier.causal_map(model, problems, periods=5, sites="resid", layers=1, controls=0).table
    assert table["site"].tolist() == ["all", "resid"]
    with mf.patched(model, mf.remove_periods(5, sites="resid", layers=1)):
        assert table["loss"].tolist() == pytest.approx([mf.evaluate(model, problems).loss] * 2, abs=1e-5)


def test_the_worst_module_is_tested_on_problems_that_did_not_pick_it():
    model, problems = tiny.loaded("gpt2"), tiny.problems(2)
    found = fourier.causal_map(model, problems, periods=5, hold=[], controls=1)
    rows = [fourier.causal_map(model, problems[row], periods=5, hold=[], controls=0).table[1:] for row in (0, 1)]
    worst = [table["damage"].idxmax() for table in rows]
    assert worst[0] != worst[1]
    picking = worst.index(found.table["p_value"][1:].first_valid_index())
    tested = found.draws.query("site != 'all' and control == 'real'")["damage"].item()
    assert tested == pytest.approx(rows[1 - picking]["damage"][worst[picking]], abs=1e-5)


def test_an_unused_wave_does_no_damage_once_the_others_are_held():
    model, problems = circle()
    plain = fourier.causal_map(model, problems, components=UNUSED, hold=[], controls=0, **LAST).table.iloc[0]
    held = fourier.causal_map(model, problems, components=UNUSED, controls=0, **LAST).table.iloc[0]
    assert plain["accuracy"] < 0.5
    assert plain["leakage"] > 0.99
    assert (held["accuracy"], held["damage"]) == pytest.approx((1, 0), abs=1e-3)


def test_the_default_waves_track_the_answer_and_need_not_be_peaks():
    model, problems = circle()
    assert CONSTANT in mf.fourier_lens(model, problems).table.nlargest(12, "magnitude")["component"].tolist()
    found = fourier.causal_map(model, problems[1::2], validation=problems[::2], controls=0, **LAST)
    assert found.table["component"].unique().tolist() == [24, 11, 3]
    assert (found.provenance["examples"], found.notes) == (29, [])
    assert "frequency 3" in found.summary()
    assert "period" not in found.summary()


def test_noise_and_constants_do_not_track():
    generator, places = torch.Generator().manual_seed(0), torch.arange(12) * 3
    constant = 50 * torch.cos(2 * math.pi * torch.arange(40) / 5)
    alarms = [tracking_waves(constant + torch.randn(12, 40, generator=generator), places) for _ in range(200)]
    assert sum(map(bool, alarms)) <= 10


def test_a_period_between_the_bins_is_mapped_as_it_is():
    model, problems = tiny.loaded("gpt2"), tiny.problems(6)
    row = fourier.causal_map(model, problems, periods=7, hold=[2, 10], controls=0).table.iloc[0]
    with mf.patched(model, mf.remove_periods(7, hold=[2, 10])):
        assert (row["period"], row["loss"]) == pytest.approx((7, mf.evaluate(model, problems).loss), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No wave in the logits tracks the answer"),
        ({"periods": 2, "validation": tiny.problems(4)}, "Leave one of the two out"),
        ({"periods": 2, "modulus": 10**9}, "the limit is"),
        ({"periods": 2, "controls": 10**6}, "the limit is"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(mf.InputError, match=message):
        fourier.causal_map(tiny.loaded("gpt2"), tiny.problems(), **options)
