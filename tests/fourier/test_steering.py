"""Turning waves, in the last residual and before it."""

import pytest
import torch

import mechfourier as mf
from mechfourier import fourier
from tests import tiny
from tests.fourier.planted import FREQUENCIES, UNUSED, circle, copier

PERIODS = [2, 5, 8, 40]


def test_steering_moves_the_answer_from_the_layer_that_writes_it():
    model, problems = copier(*PERIODS)
    with mf.patched(model, mf.steer(3, PERIODS)):
        assert mf.evaluate(model, problems).predictions == [(n + 3) % 40 for n in range(40)]
    found = fourier.steering_test(model, problems, shifts=[-7, 1, 99], periods=PERIODS)
    columns = ["shift", "problems", "moved", "stayed", "offline", "control_moved", "p_value"]
    assert found.table[columns].to_numpy().tolist() == [[-7, 33, 1, 0, 1, 0, 0.05], [1, 39, 1, 0, 1, 0, 0.05]]
    assert found.by_layer[["moved", "stayed"]].to_numpy().tolist() == [[0, 1], [1, 0], [1, 0]]
    assert found.best_layer[["layer", "moved", "verdict"]].to_numpy().tolist() == [[1, 1, "found"]] * 2
    assert found.draws.query("control != 'real'").groupby("layer", dropna=False).size().tolist() == [2 * 2 * 19] * 2


def test_the_last_residual_is_a_ceiling_and_an_earlier_layer_is_the_test():
    model, problems = copier(*PERIODS)
    found = fourier.steering_test(model, problems, shifts=1, periods=PERIODS)
    assert found.summary().startswith("Turning 4 waves in layer 1 alone, which other problems chose, moves 100.0%")
    assert (found.overview()["layer"].item(), found.figure().layout.title.text) == (1, "Steering at layer 1")

    # Layer 0 does not hold the waves yet, so nothing but the last residual follows.
    found = fourier.steering_test(model, problems, shifts=1, periods=PERIODS, layers=[0, 2])
    assert (found.table["verdict"].item(), found.overview()["verdict"].item()) == ("found", "not found")
    assert "more than the controls" not in found.summary()
    assert "In the last residual 100.0% move, which is a ceiling and no test" in found.summary()

    alone = fourier.steering_test(model, problems, shifts=1, periods=PERIODS, layers=2)
    assert alone.summary().startswith("No earlier layer was tested")


def test_a_sweep_judges_steering_by_what_its_waves_decide():
    model, problems = copier(*PERIODS)
    turns = {"all": mf.steer(3, PERIODS), "too early": mf.steer(3, PERIODS, layers=0), "fives": mf.steer(8, 5)}
    assert mf.sweep(model, problems, turns, controls=0).table["moved"][1:3].tolist() == [1, 0]
    numbers, answers = mf.Study(model).numbers, torch.tensor([4.0, 4, 4])
    assert turns["fives"].follows(torch.tensor([12.0, 37, 13]), answers, numbers).tolist() == [True, True, False]


def test_the_residual_is_turned_once_however_many_layers_are_surveyed():
    model, problems = copier(*PERIODS)
    found = fourier.steering_test(model, problems, shifts=3, periods=PERIODS, layers=[1, 2], controls=0)
    assert found.table["moved"].tolist() == [1]


def test_the_mean_is_kept_where_that_is_asked():
    model, problems = copier(*PERIODS)
    # The mean of one problem is that problem's state, so there is no deviation left to turn.
    options = {"shifts": [3], "periods": PERIODS, "controls": 0}
    for keep_mean, moved in ((None, 1), (problems[7], 0)):
        found = fourier.steering_test(model, problems[[7, 7]], keep_mean=keep_mean, **options)
        assert found.table[["moved", "stayed"]].to_numpy().tolist() == [[moved, 1 - moved]]


def test_a_layer_that_does_not_hold_the_waves_is_said_to_fail():
    model, problems = copier(*PERIODS)
    found = fourier.steering_test(model, problems[:12], shifts=1, periods=PERIODS, layers=0)
    assert (found.table["moved"].item(), found.table["offline"].item(), found.table["p_value"].item()) == (0, 1, 1)
    assert "shift +1 is not shown to beat the controls" in found.summary()


def test_on_a_circle_the_targets_wrap_around():
    model, problems = circle()
    table = fourier.steering_test(model, problems, shifts=[-5, 70], components=FREQUENCIES, controls=0).table
    assert table[["problems", "moved"]].to_numpy().tolist() == [[59, 1], [59, 1]]
    unused = fourier.steering_test(model, problems, shifts=5, components=UNUSED + 1, controls=0)
    assert unused.table[["moved", "stayed"]].to_numpy().tolist() == [[0, 1]]
    assert "frequency 8" in unused.summary()


@pytest.mark.parametrize(
    ("shifts", "message"),
    [([], "holds 0 values"), (range(5000), "from 1 to 1,000"), ([500], "out of the number space")],
)
def test_bad_shifts_are_explained(shifts, message):
    with pytest.raises(mf.InputError, match=message):
        fourier.steering_test(tiny.loaded("gpt2"), tiny.problems(), periods=5, shifts=shifts)
