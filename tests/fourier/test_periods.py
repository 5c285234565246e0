"""What single periods give: alone, as errors, as the smallest set, by neuron and by dimension."""

from functools import cache

import pandas as pd
import pytest

import mechfourier as mf
from mechfourier import fourier
from tests import tiny
from tests.fourier.planted import copier


@pytest.fixture(scope="module")
def planted():
    return copier(2, 5, 8, 40)


def test_one_period_alone_gives_the_answer_modulo_it(planted):
    model, problems = planted
    table = fourier.single_pass_analysis(model, problems, periods=[2, 5, 40], keep_mean=problems).table
    assert table["accuracy"].tolist() == [1] * 9
    assert table["p_value"].tolist() == pytest.approx(
        [modulus**-40 for modulus in table["modulus"].tolist()], rel=1e-6, abs=0
    )
    assert table.query("period == 40")["median_error"].tolist() == [0] * 3
    unused = fourier.single_pass_analysis(model, problems, periods=[10]).table
    assert unused["p_value"].min() > 0.05


def test_parity_is_no_finding_where_every_answer_is_even(planted):
    model, problems = planted
    found = fourier.single_pass_analysis(model, problems[::2], periods=2)
    assert found.table[["accuracy", "shuffled", "p_value"]].to_numpy().tolist() == [[1, 1, 1]] * 3
    assert set(found.table["verdict"]) == {"not found"}


def test_without_the_long_periods_errors_are_multiples_of_ten(planted):
    model, problems = planted
    with mf.patched(model, mf.remove_periods([8, 40])):
        errors, predictions = fourier.error_analysis(model, problems), mf.evaluate(model, problems).predictions
    assert errors.table["multiples"].tolist() == errors.table["accuracy"].tolist() == [1, 1, 1]
    assert errors.errors["error"].tolist() == [guess - n for n, guess in enumerate(predictions)]
    by_parity = errors.by_residue.query("modulus == 2")["accuracy"].tolist()
    assert by_parity == [sum(predictions[n] == n for n in range(parity, 40, 2)) / 20 for parity in (0, 1)]
    assert "100% are off by a multiple of 10" in errors.summary()
    assert "less than 6" not in errors.summary()


def test_a_right_answer_is_no_multiple_of_anything(planted):
    model, problems = planted
    answers = [answer + off for answer, off in zip(problems.answers, [0, 0, 0, 0, 10, 2, 1, 5], strict=False)]
    table = fourier.error_analysis(model, mf.Problems(problems.prompts[:8], answers)).table
    assert table[["multiples", "accuracy"]].to_numpy().tolist() == [[2 / 4, 6 / 8], [2 / 4, 6 / 8], [1 / 4, 5 / 8]]


def test_the_smallest_set_drops_periods_that_are_not_needed():
    model, problems = copier(2, 4, 5, 8)
    found = fourier.minimal_periods(model, problems[::2], problems[1::2])
    last = found.table.iloc[-1]
    assert sorted(found.periods) == [5, 8]  # Their least common multiple is the whole space.
    assert (last["accuracy"], found.full_accuracy, last["verdict"], last["excluded_verdict"]) == (
        1,
        1,
        "found",
        "found",
    )
    draws = found.draws.query("size == 2 and control != 'real'")["accuracy"]
    assert (last["p_value"], last["control_accuracy"], last["control_accuracy_max"]) == (
        1 / (1 + len(draws)),
        draws.mean(),
        draws.max(),
    )
    assert draws.max() <= 0.5


def test_the_neurons_of_a_period_are_the_planted_ones(planted):
    model, problems = planted
    found = fourier.period_neurons(model, problems, 5, top=4)
    top = found.overview()
    assert sorted(top[["layer", "neuron", "silenced"]].to_numpy().tolist()) == [[1, n, True] for n in (1, 5, 9, 13)]
    assert (top["share"].sum(), found.provenance["held_out_share"]) == pytest.approx((1, 1), abs=1e-4)
    assert found.removal["p_value"][1] == 0.05
    assert (found.provenance["chosen_on"], found.provenance["scored_on"], len(found.draws)) == (20, 20, 20)
    by_wave = fourier.reconstruct(model, problems[0], top=4)
    height = by_wave.waves[by_wave.table["period"].tolist().index(5), 0].item()
    assert found.table["logit"].sum() == pytest.approx(height, rel=1e-3)


def test_neurons_are_chosen_on_the_validation_problems_and_removed_on_the_others():
    model, problems, others = tiny.loaded("gpt2"), tiny.problems(12)[:6], tiny.problems(12)[6:]
    options = {"top": 3, "layers": 2, "controls": 0}
    found = fourier.period_neurons(model, problems, 7, validation=others, **options)
    neurons = fourier.period_neurons(model, others, 7, **options).overview()["neuron"].tolist()
    assert set(found.table.query("silenced")["neuron"]) == set(neurons) != set(found.overview()["neuron"])
    means = mf.activations(model, others, sites="neuron", layers=2)["neuron", 2].mean(0)[neurons]
    with mf.patched(model, mf.Intervention(lambda x: 0 * x + means, sites="neuron", layers=2, units=neurons)):
        assert found.removal["loss"][1] == pytest.approx(mf.evaluate(model, problems).loss, abs=1e-5)


def test_overlap_finds_the_dimensions_that_hold_a_period(planted):
    model, problems = planted
    found = mf.outlier_overlap(model, problems[:8], [1, 5, 9, 13, 17, 21, 25, 29], periods=[5, 8])
    five, eight = found.table.to_dict("records")
    assert five["share"] > 0.8 > 0.01 > eight["share"]
    assert five["kept"] < 1e-3 < 0.9 < eight["kept"]
    assert (five["verdict"], five["share_verdict"]) == ("found", "found")
    assert (eight["verdict"], eight["share_verdict"]) == ("not found", "not found")


ANALYSES = {
    "ablation": lambda model, data: mf.ablate(model, data, filters={"one": mf.remove_periods(5)}, controls=0),
    "causal map": lambda model, data: fourier.causal_map(model, data, periods=5, layers=2, controls=0),
    "steering": lambda model, data: fourier.steering_test(model, data, periods=5, shifts=7, controls=0),
    "single pass": lambda model, data: fourier.single_pass_analysis(model, data, periods=5),
    "smallest set": lambda model, data: fourier.minimal_periods(model, data[:3], data[3:], controls=0),
    "heads": lambda model, data: fourier.head_lens(model, data, layers=2),
    "neurons": lambda model, data: fourier.period_neurons(model, data, 5, layers=2, controls=0),
    "overlap": lambda model, data: mf.outlier_overlap(model, data, 3, periods=5, controls=0),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_result_says_that_the_number_space_was_trimmed(name):
    found = ANALYSES[name](tiny.loaded("gpt2"), tiny.problems(6))
    assert any("trimmed to the first 40" in note for note in found.notes)
    assert "nan" not in found.summary()


@cache
def digit_model():
    plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(10, 0))
    return mf.load(plain, tokenizer=tokenizer)


@pytest.mark.parametrize("name", [*ANALYSES, "errors"])
def test_one_digit_is_analysed_as_the_same_prompts_written_out(name):
    run, answers = ANALYSES.get(name, fourier.error_analysis), [17, 23, 48, 51, 66, 92]
    at_digit = run(digit_model(), mf.Problems([f"Put {n}:" for n in answers], answers).at_digit(0))
    written = run(digit_model(), mf.Problems([f"Put {n}: {n // 10}" for n in answers], [n % 10 for n in answers]))
    if name == "steering":  # Only a digit is known to wrap around.
        assert (at_digit.table["problems"].item(), written.table["problems"].item()) == (6, 2)
        return
    for ours, theirs in zip(vars(at_digit).values(), vars(written).values(), strict=True):
        if isinstance(ours, pd.DataFrame):
            same = ours.columns.difference(["norm_removed"])  # A written answer is fed, and so filtered as well.
            pd.testing.assert_frame_equal(ours[same], theirs[same], atol=1e-4)
