"""Intervals against scipy, and against how often they hold the truth."""

import numpy as np
import pytest
import torch
from scipy import stats

from mechfourier.core.stats import p_value, paired_rate_interval, proportion_interval, rate_interval, ratio_interval


@pytest.mark.parametrize(("hits", "trials"), [(0, 15), (15, 15), (1, 1), (7, 40), (3418, 3419)])
def test_a_share_has_wilsons_interval(hits, trials):
    wanted = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert proportion_interval(hits, trials) == pytest.approx(tuple(wanted), abs=1e-12)


def test_a_mean_has_students_interval():
    values = torch.tensor([0.3, 1.9, 2.2, 0.4, 5.0])
    wanted = stats.ttest_1samp(values.double(), 0).confidence_interval()
    assert ratio_interval(values, torch.ones(5))[1:] == pytest.approx(tuple(wanted))


def covered(intervals, truth):
    return np.mean([low <= truth <= high for _, low, high in intervals])


def test_a_share_of_tokens_allows_for_texts_that_differ():
    rng, trials = np.random.default_rng(0), torch.full([16], 30.0)
    runs = [torch.tensor(rng.binomial(30, rng.beta(2, 2, 16))).double() for _ in range(800)]
    assert 0.93 < covered([rate_interval(hits, trials) for hits in runs], 0.5) < 0.97


def test_a_paired_change_is_covered_even_where_it_is_rare():
    rng, trials = np.random.default_rng(0), torch.ones(64)
    for chances, least, most in (([0.2, 0.7, 0.1], 0.93, 0.97), ([0.02, 0.98, 0], 0.95, 1)):
        runs = [torch.tensor(rng.choice([-1.0, 0, 1], 64, p=chances)) for _ in range(800)]
        assert least < covered([paired_rate_interval(run, trials) for run in runs], chances[2] - chances[0]) <= most


def test_a_p_value_counts_the_real_value_and_its_ties():
    assert [p_value(real, [1, 2, 3]) for real in (0, 2, 2.5, 9)] == [1, 0.75, 0.5, 0.25]
    assert p_value(3 + 1e-7, [1, 2, 3], tolerance=1e-6) == 0.5
