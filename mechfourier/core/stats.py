"""95% intervals."""

import math

from jaxtyping import Float, Real
from scipy import stats
from torch import Tensor

Interval = tuple[float, float]


def proportion_interval(hits: int, trials: int) -> Interval:
    """Wilson's interval."""
    if trials == 0:
        return math.nan, math.nan
    low, high = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def ratio_interval(totals: Float[Tensor, " n"], counts: Real[Tensor, " n"]) -> tuple[float, float, float]:
    """A mean over tokens and its interval, from each sequence's total and count.

    Tokens of one sequence are not independent, so sequences are the unit of sampling.
    """
    totals, counts = totals.double(), counts.double()
    mean, n = float(totals.sum() / counts.sum()), len(totals)
    if n < 2:
        return mean, math.nan, math.nan
    error = math.sqrt(float((totals - mean * counts).square().sum()) * n / (n - 1)) / float(counts.sum())
    margin = float(stats.t.ppf(0.975, n - 1)) * error
    return mean, mean - margin, mean + margin


def rate_columns(name: str, hits: Tensor) -> dict[str, float]:
    """The share of true values, with its interval, as the columns `name`, `name_low` and `name_high`."""
    count = int(hits.sum())
    low, high = proportion_interval(count, len(hits))
    return {name: count / len(hits) if len(hits) else math.nan, f"{name}_low": low, f"{name}_high": high}


def ratio_columns(name: str, totals: Tensor, counts: Tensor | None = None) -> dict[str, float]:
    """The same columns for `ratio_interval`. Without `counts`, it is a plain mean."""
    interval = ratio_interval(totals, totals.new_ones(len(totals)) if counts is None else counts)
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
