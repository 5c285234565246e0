"""Calibration under each null, and power against planted periods."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage, signal, stats

import mechfourier as mf
from mechfourier.fourier import OperandSpectrum
from mechfourier.fourier.significance import alignment_test, background_test, excess, readout_p_values
from mechfourier.fourier.spectra import background_fields
from mechfourier.fourier.transform import transform
from tests import tiny


def assert_calibrated(alarms, runs):
    assert stats.binomtest(int(alarms), runs, 0.05, alternative="greater").pvalue > 0.01


def smooth_noise(kind, size, width, rng):
    white = rng.standard_normal((size + 200, width))
    if kind == "one strong direction":
        white, kind = white + 3 * rng.standard_normal((size + 200, 1)), "autoregressive"
    made = {
        "white": lambda: white,
        "autoregressive": lambda: signal.lfilter([1], [1, -0.9], white, axis=0),
        "random walk": lambda: white.cumsum(0),
        "blurred": lambda: ndimage.gaussian_filter1d(white, 3, axis=0) + 0.05 * rng.standard_normal(white.shape),
    }
    return torch.tensor(made[kind]()[100:-100])


def peaks_of(values):
    labels = pd.DataFrame({"site": ["resid"], "layer": [0]})
    return OperandSpectrum(**background_fields(labels, [values]), provenance={}).peaks()


def wave(period, size, width, rng):
    return torch.tensor(np.cos(2 * math.pi * np.arange(size)[:, None] / period + rng.uniform(0, 7, width)))


def test_smooth_noise_has_no_peaks():
    rng, runs = np.random.default_rng(0), 100
    kinds = ["white", "autoregressive", "random walk", "blurred", "one strong direction"]
    alarms = {
        (kind, width): sum(
            bool(background_test(transform(smooth_noise(kind, size, width, rng).T), size)[1].min() <= 0.05)
            for size in [60, 61] * (runs // 2)
        )
        for kind in kinds
        for width in (1, 64)
    }
    assert sum(alarms.values()) <= 0.06 * runs * len(alarms), alarms
    assert max(alarms.values()) <= 0.11 * runs, alarms


@pytest.mark.parametrize("periods", [[2, 2.5, 5, 10], [7.3], [3.1, 47.0], [100.0, 13.7]])
def test_periods_on_and_off_the_bins_are_found_in_smooth_noise(periods):
    rng = np.random.default_rng(0)
    values = smooth_noise("autoregressive", 520, 64, rng) + sum(math.sqrt(p) * wave(p, 520, 64, rng) for p in periods)
    assert sorted(peaks_of(values)["period"]) == pytest.approx(sorted(periods), rel=0.005)


def test_harmonics_name_their_base_and_keep_their_rows():
    rng = np.random.default_rng(0)
    values = smooth_noise("white", 300, 32, rng) + sum(wave(p, 300, 32, rng) for p in (10, 5, 10 / 3, 2, 7.5, 300 / 23))
    found = peaks_of(values).sort_values("period")
    assert found["base_period"].tolist() == pytest.approx([10, 10, 10, 7.5, 10, 300 / 23])
    assert found["harmonic"].tolist() == [5, 3, 2, 1, 1, 1]
    assert peaks_of(smooth_noise("white", 300, 32, rng) + wave(2.5, 300, 32, rng))[
        ["base_period", "harmonic"]
    ].to_numpy().tolist() == [[5, 2]]


def test_the_lens_estimates_a_period_between_bins():
    model, problems = tiny.planted_periods([7.3], 60)
    found = mf.fourier_lens(model, problems).peaks().query("site == 'mlp'")
    assert found["period"].tolist() == pytest.approx([7.3], rel=0.005)
    assert found["component"].tolist() == [8]


@pytest.mark.real
def test_random_directions_through_gpt2s_readout_have_no_peaks(adder):
    directions = torch.randn(4000, 768, generator=torch.Generator().manual_seed(1))
    spectrum = mf.spectrum(adder, directions)
    raw = spectrum.table.set_index("period")["magnitude"]
    assert (raw[[2.5, 5, 10]] > 2.5 * raw.median()).all()  # The readout's own peaks, which must not be reported.
    assert spectrum.peaks().empty
    over = excess(spectrum.magnitude, spectrum.readout_rows)
    alarms = sum(bool((readout_p_values(one[None], spectrum.readout_rows) <= 0.05).any()) for one in over[:600])
    assert_calibrated(alarms, 600)
    assert alarms > 10  # Nor is the test blind.
    assert_calibrated(
        sum(bool((readout_p_values(run, spectrum.readout_rows) <= 0.05).any()) for run in over.split(20)), 200
    )
    planted = mf.remove_periods(13, hold=[]).basis(adder)[:, 0]
    assert mf.spectrum(adder, directions[0] + 15 * planted).peaks()["period"][0] == 13


@pytest.mark.parametrize("periods", [[2, 5], [2, 2.5, 10 / 3, 5, 10]])
def test_among_ten_digits_the_planted_periods_are_peaks_even_if_all_are(periods):
    model, problems = tiny.planted_periods(periods, 10)
    peaks = mf.fourier_lens(model, problems).peaks()
    assert set(zip(peaks["site"], peaks["layer"], strict=True)) == {("mlp", 1), ("resid", 1), ("resid", 2)}
    for _, found in peaks.groupby(["site", "layer"]):
        assert sorted(found["period"]) == pytest.approx(periods)


def test_among_ten_digits_a_vector_along_one_wave_has_that_peak():
    model = tiny.loaded("gpt2")
    along = mf.remove_periods(5, hold=[], numbers=10).basis(model)[:, 0]
    assert mf.spectrum(model, along, numbers=10).peaks()["period"].tolist() == [5]


def test_the_test_for_few_components_is_calibrated_under_a_lopsided_readout():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(5, 2, 64, generator=generator) * torch.randn(64, generator=generator).exp()
    rows[-1, 1] = 0
    vectors = torch.randn(2000, 64, generator=generator)
    power, lengths = (rows @ vectors.T).square().sum(1).T, vectors.square().sum(1, keepdim=True)
    alarms = sum(
        bool(alignment_test(p[None], n[None], rows)[1].min() <= 0.05) for p, n in zip(power, lengths, strict=True)
    )
    assert_calibrated(alarms, 2000)
    assert alarms > 10


@pytest.mark.filterwarnings("ignore::mechfourier.MechFourierWarning")
def test_untrained_models_have_no_peaks_among_digits():
    """The size of a sum is linear in its operands' tokens, and a copy is its own last token through tied weights."""
    sums, copies = (
        mf.addition(operands=range(10, 50)).train[:48],
        mf.Problems([f"{n}" for n in range(110, 150)], [n % 10 for n in range(110, 150)]),
    )
    plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(10, 0), num_hidden_layers=2)
    model, results = mf.load(plain, tokenizer=tokenizer), []
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.data.normal_(std=0.02, generator=generator)
        model.W_U.data.copy_(model.W_E.T.clone())  # A HookedTransformer does not keep them tied.
        results += [mf.fourier_lens(model, problems) for problems in (sums.at_digit(0), sums.at_digit(1), copies)]
    assert max(lens.table["tracking"].max() for lens in results) > 0.9
    assert_calibrated(sum(not lens.peaks().empty for lens in results), len(results))


@pytest.mark.parametrize("size", [10, 40])
def test_a_wave_that_does_not_move_with_the_answer_is_no_peak(size):
    model, problems = tiny.planted_periods([2, 5], size)
    evens = mf.Problems(problems.prompts[::2] * 4, problems.answers[::2] * 4)
    assert set(mf.fourier_lens(model, evens).peaks()["period"]) == {5}
    unrelated = mf.Problems(problems.prompts * 2, [n for n in (0, 1) for _ in range(size)])
    assert mf.fourier_lens(model, unrelated).peaks().empty
    assert "do not vary enough" in mf.fourier_lens(model, problems[3]).summary()


def test_a_silent_signal_has_no_peaks():
    assert peaks_of(torch.ones(40, 3)).empty
    assert mf.spectrum(tiny.loaded("gpt2"), torch.zeros(64)).peaks().empty
    assert not transform(torch.ones(10)).abs().max() > 1e-6


def test_shapes_are_checked_while_the_tests_run():
    with pytest.raises(TypeError, match="rows"):
        excess(torch.ones(3), torch.ones(4, 2, 8))
