"""Fitting planes, and removing and turning them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

import mechfourier as mf
from mechfourier.fourier import fit_planes
from mechfourier.fourier.hidden.planes import fitting
from mechfourier.fourier.hidden.planes.quantities import held_out_together
from mechfourier.fourier.hidden.planes.scan import scan_periods, wave_errors
from mechfourier.fourier.hidden.reading import Folds, Tokens, scrambles
from mechfourier.fourier.hidden.reading import Ridge as OurRidge
from mechfourier.fourier.hidden.waves import Waves
from tests import planted_adder, tiny
from tests.planted_adder import PERIODS, UNITS, copied, digit_adder

TASK = planted_adder.task()
TRAIN, TEST = TASK.train[:300].at_digit(0), TASK.test.at_digit(0)


@pytest.fixture(scope="module")
def planes():
    return fit_planes(digit_adder(), TRAIN, periods=PERIODS)


def nine_waves(values):
    return np.delete(planted_adder.waves(values).double().numpy(), 1, axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_the_turn_takes_the_waves_of_a_value_to_those_of_the_shifted_one(seed):
    rng, whole = np.random.default_rng(seed), seed % 2 == 0
    waves, values = Waves((2.0, *rng.uniform(2, 200, 3)), whole), torch.tensor(rng.uniform(-500, 500, 21))
    shift, *_ = values = values.round() if whole else values
    torch.testing.assert_close(waves(values) @ waves.turn(float(shift), waves.periods), waves(values + shift))


def test_planted_planes_are_recovered_where_they_were_planted(planes):
    by_layer = planes.table.groupby("layer")
    assert by_layer["readable"].sum().tolist() == [0, 5, 5]
    assert by_layer["r2"].min()[1] > 0.98 > 0.1 > planes.table["control_r2"].max()
    wanted = np.delete(np.eye(10), 1, axis=0)
    assert planes.writer(1)[:, copied(UNITS)].numpy() == pytest.approx(wanted, abs=0.02)
    assert planes.decoy.periods == tuple(PERIODS[1:])  # a - b has the parity of a + b.


def test_the_fit_equals_scikit_learns():
    model, problems = tiny.loaded("llama"), mf.addition(operands=range(20)).train
    found = fit_planes(model, problems, periods=PERIODS, site="mlp", layers=1)
    x, f = mf.activations(model, problems, sites="mlp")["mlp", 1].double().numpy(), nine_waves(problems.answers)

    def ridge(rows):
        return Ridge(0.01 * x[rows].var(0).mean() * len(x[rows])).fit(x[rows], f[rows])

    writer, reader = LinearRegression().fit(f, x).coef_.T, ridge(slice(None)).coef_.T
    assert found.writer(1).numpy() == pytest.approx(writer, abs=1e-5)
    assert found.reader(1).numpy() == pytest.approx(reader @ np.linalg.inv(writer @ reader), rel=1e-3, abs=1e-2)


@pytest.mark.parametrize("width", [8, 100])
def test_cross_validation_equals_refitting_without_each_fold(width):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(60, width + 3, generator=generator).double().add(5).split([width, 3], dim=1)
    folds = Folds.of(torch.arange(60).remainder(23).tolist(), generator).rows
    misses, ridge = OurRidge(x).without(folds).misses(y), Ridge(0.01 * float(x.var(0, correction=0).mean()) * 60)
    splits = [(np.setdiff1d(range(60), rows), rows.numpy()) for rows in folds]
    assert (y - misses).numpy() == pytest.approx(cross_val_predict(ridge, x.numpy(), y.numpy(), cv=splits))


def test_the_r2_is_that_of_the_held_out_readings(planes):
    readings = planes.readings[1, :, -2:].numpy()
    wanted = r2_score(nine_waves(planes.values)[:, -2:], readings, multioutput="variance_weighted")
    assert planes.table.query("layer == 1")["r2"].iloc[-1] == pytest.approx(wanted, abs=1e-5)


def test_errors_summed_by_distance_equal_the_quadratic_forms():
    generator = torch.Generator().manual_seed(0)
    values, orders = 30 * torch.rand(12, generator=generator).double(), scrambles(12, 2, generator)
    root, waves = torch.randn(2, 12, 12, generator=generator).double(), Waves((2.0, 7.3), whole=False)
    wanted = waves.by_period((root[:, None] @ waves(values)[orders]).square().sum(2))
    torch.testing.assert_close(wave_errors(root.mT @ root, values, orders, waves.periods), wanted)


def test_sums_gathered_batch_by_batch_give_the_same_planes(planes, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_KEPT", 90)
    with mf.options(batch_size=32):
        streamed = fit_planes(digit_adder(), TRAIN, periods=PERIODS, layers=1)
    torch.testing.assert_close(streamed.writer(1), planes.writer(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(streamed.reader(1), planes.reader(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shift", [1, -3, 5])
def test_saved_and_pickled_planes_still_move_the_digit(planes, shift, tmp_path):
    turn = mf.load_result(planes.save(tmp_path / "planes")).steer(shift, layers=1)
    assert pickle.loads(pickle.dumps(turn)) == turn == planes.steer(shift, layers=1) != planes.steer(2, layers=1)
    with mf.patched(digit_adder(), pickle.loads(pickle.dumps(turn))):
        predictions = mf.evaluate(digit_adder(), TEST).predictions
    assert list(map(int, predictions)) == [(answer + shift) % 10 for answer in TEST.answers]


@pytest.mark.parametrize(("site", "position"), [("resid", "last"), ("head", "b"), ("neuron", -2), ("embed", "a")])
def test_both_edits_follow_their_formulas_at_any_site(site, position):
    model, task = tiny.loaded("llama"), mf.addition(operands=range(10, 40), templates="Put:{a},{b}+")
    found = fit_planes(model, task.train[:150], of="a", periods=[2, 7], site=site, layers=1, position=position)
    (layer,), waves = found.layers, Waves((2, 7))

    def states(*edits):
        with mf.patched(model, *edits):
            return mf.activations(model, task.test[:8], sites=site, positions=position)[site, layer].flatten(1).double()

    before, writer, mean = states(), found.writer(layer), found.means[0]
    read = (before - mean) @ found.reader(layer) + found.wave_mean
    turned = before + read @ (waves.turn(3, [7]) - torch.eye(3)) @ writer
    torch.testing.assert_close(states(found.steer(3, periods=7)), turned, atol=1e-4, rtol=0)
    removed = before - (before - mean) @ torch.linalg.pinv(writer) @ writer
    torch.testing.assert_close(states(found.remove()), removed, atol=1e-4, rtol=0)


def test_a_sweep_gives_them_controls_and_clears_the_decoy(planes):
    conditions = {"sum": planes.remove(layers=1), "decoy": planes.decoy.remove(layers=1)}
    found = mf.sweep(digit_adder(), TEST[:64], conditions)
    table = found.table.set_index("condition")
    assert set(found.draws["control"]) == {"real", "directions", "push"}
    assert table["accuracy"]["sum"] < 0.3 < 0.99 < table["accuracy"]["decoy"]
    assert table["verdict"][["sum", "decoy"]].tolist() == ["found", "not found"]


def scanned(states, values, seed=0):
    table = scan_periods([states], values.double(), Tokens([[0]] * len(values)), 19, seed)
    return table["period"][table["found"]].tolist()


@pytest.mark.parametrize("periods", [[2, 7, 13], [2.5, 10 / 3, 50], [59 / 17]])
def test_the_scan_finds_planted_periods_and_no_others(periods):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(59, [300], generator=generator)
    signal = planted_adder.waves(values, periods) @ torch.randn(2 * len(periods), 32, generator=generator)
    assert scanned(signal + torch.randn(300, 32, generator=generator), values) == periods


@pytest.mark.parametrize("seed", range(4))
def test_neither_noise_nor_a_lookup_table_gives_a_period(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(40, [300], generator=generator)
    assert scanned(torch.randn(300, 64, generator=generator), values, seed) == []
    assert scanned(torch.randn(40, 64, generator=generator)[values], values, seed) == []


def test_periods_are_found_in_a_model_and_none_for_random_values(tmp_path):
    assert set(PERIODS) <= set(fit_planes(digit_adder(), TRAIN, layers=1).periods)
    noise = fit_planes(digit_adder(), TRAIN, of=np.random.default_rng(0).integers(80, size=len(TRAIN)))
    assert (noise.periods, len(noise.table), len(noise.figures())) == ((), 0, 1)
    assert "no period" in repr(mf.load_result(noise.save(tmp_path / "noise")))
    assert "Fitted planes" in mf.Report(noise).html()
    with pytest.raises(mf.InputError, match="No period"):
        noise.steer(1)


def test_mirror_images_are_held_out_together():
    pairs = [(a, b) for a in range(12) for b in range(12)]
    problems = mf.Problems([f"{a},{b}" for a, b in pairs], map(sum, pairs), operands=pairs)
    keys = dict(zip(pairs, held_out_together(problems, pairs, problems.answers), strict=True))
    assert keys[3, 5] == keys[5, 3] != keys[4, 4]


def test_a_quantity_may_be_a_name_a_function_or_values():
    options, values = {"periods": 5, "layers": 1, "controls": 0}, [a - b for a, b in TRAIN.operands]
    tables = [fit_planes(digit_adder(), TRAIN, of=of, **options).table for of in ("a - b", int.__sub__, values)]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": "sum"}, "not known"),
        ({"of": [1, 2]}, "one finite number for each"),
        ({"of": [float("nan")] * 300}, "one finite number for each"),
        ({"of": [10] * 300, "periods": 5}, "same in every problem"),
        ({"periods": [1]}, "2 or more"),
        ({"position": "all"}, "one position"),
        ({"controls": 3}, "give periods="),
        ({"decoy": "a + b"}, "same number"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(mf.InputError, match=message):
        fit_planes(digit_adder(), TRAIN, **options)


@pytest.mark.parametrize(
    ("shift", "options", "message"),
    [
        (0.5, {}, "whole number"),
        (1, {"layers": [1, 2]}, "turn it again"),
        (1, {"layers": 7}, "No planes were fitted"),
        (1, {"periods": 7}, "not fitted"),
    ],
)
def test_a_turn_that_would_mislead_is_refused(planes, shift, options, message):
    with pytest.raises(mf.InputError, match=message):
        planes.steer(shift, **options)


def test_another_models_planes_are_refused(planes):
    with pytest.raises(mf.InputError, match="96 wide"), mf.patched(tiny.loaded("gpt2"), planes.remove(layers=1)):
        pass


def test_too_few_scrambles_are_not_taken_for_a_verdict():
    untested, few = (fit_planes(digit_adder(), TRAIN, periods=PERIODS, controls=count) for count in (0, 2))
    assert "No scrambled order was drawn" in untested.summary()
    assert "too few orders were scrambled" in few.summary()
    assert "no better than" not in few.summary()
    assert "too few times" in mf.fourier.lens_agreement(digit_adder(), few, controls=2).summary()
