"""Calibration under each null, and power against planted periods."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage, signal, stats

import mechfourier as mf
from mechfourier.fourier import OperandSpectrum
from mechfourier.fourier.significance import background_test, excess, readout_p_values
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
    planted = mf.remove_periods(13).basis(adder)[:, 0]
    assert mf.spectrum(adder, directions[0] + 15 * planted).peaks()["period"][0] == 13


def test_a_silent_signal_has_no_peaks():
    assert peaks_of(torch.ones(40, 3)).empty
    assert mf.spectrum(tiny.loaded("gpt2"), torch.zeros(64)).peaks().empty
    assert not transform(torch.ones(10)).abs().max() > 1e-6


def test_shapes_are_checked_while_the_tests_run():
    with pytest.raises(TypeError, match="rows"):
        excess(torch.ones(3), torch.ones(4, 2, 8))
