"""95% intervals, and p-values from random draws."""

import math
from collections.abc import Sequence

from jaxtyping import Float, Real
from scipy import special  # scipy.stats would add a second to the first call.
from torch import Tensor

LEVEL = 0.05
"""A finding survives its controls at this p-value or less."""
_Z = float(special.ndtri(1 - LEVEL / 2))

Interval = tuple[float, float]
Estimate = tuple[float, float, float]
"""A value, and the two ends of its interval."""


def proportion_interval(hits: int, trials: int) -> Interval:
    """Wilson's interval."""
    if trials == 0:
        return math.nan, math.nan
    # By its formula: scipy's comes with a binomial test that takes a hundred times as long, and tables need thousands.
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return 0.0 if hits == 0 else centre - margin, 1.0 if hits == trials else centre + margin


def ratio_interval(totals: Float[Tensor, " n"], counts: Real[Tensor, " n"]) -> Estimate:
    """A mean over tokens and its interval, from each sequence's total and count.

    Tokens of one sequence are not independent, so sequences are the unit of sampling.
    """
    totals, counts = totals.double(), counts.double()
    mean, n = float(totals.sum() / counts.sum()), len(totals)
    if n < 2:
        return mean, math.nan, math.nan
    error = math.sqrt(float((totals - mean * counts).square().sum()) * n / (n - 1)) / float(counts.sum())
    margin = float(special.stdtrit(n - 1, 1 - LEVEL / 2)) * error
    return mean, mean - margin, mean + margin


def after_looks(estimate: Estimate, earlier: float) -> Estimate:
    """Each look at more data is another chance to err, so its interval may err half as often as the one before."""
    value, low, high = estimate
    widening = float(special.ndtri(1 - LEVEL / 2 ** (1 + earlier))) / _Z
    return value, value - widening * (value - low), value + widening * (high - value)


def rate_interval(hits: Float[Tensor, " n"], trials: Real[Tensor, " n"]) -> Estimate:
    """A share of tokens or examples, from each sequence's hits and trials.

    It covers both Wilson's interval over the trials and, where a sequence has several, the one over sequences. That
    one alone would have no width where every sequence does the same.
    """
    rate, low, high = ratio_interval(hits, trials)
    if math.isnan(rate):
        return rate, math.nan, math.nan
    total = round(float(trials.sum()))
    least, most = proportion_interval(min(max(round(rate * total), 0), total), total)
    if bool((trials > 1).any()) and not math.isnan(low):
        least, most = min(least, max(low, 0.0)), max(most, min(high, 1.0))
    return rate, min(least, rate), most  # A word error rate can pass 100%.


def paired_rate_interval(changes: Float[Tensor, " n"], trials: Real[Tensor, " n"]) -> Estimate:
    """The change in a share, from each sequence's change in hits.

    It covers Bonett and Price's interval, which has a width even where nothing changed, and the one over sequences.
    """
    change, low, high = ratio_interval(changes, trials)
    if math.isnan(change):
        return change, math.nan, math.nan
    n = float(trials.sum()) + 2
    gained, lost = (float(changes.clamp(min=0).sum()) + 1) / n, (float(-changes.clamp(max=0).sum()) + 1) / n
    margin = _Z * math.sqrt(max(gained + lost - (gained - lost) ** 2, 0) / n)
    least, most = gained - lost - margin, gained - lost + margin
    if bool((trials > 1).any()) and not math.isnan(low):
        least, most = min(least, low), max(most, high)
    return change, min(max(least, -1.0), change), max(min(most, 1.0), change)


def p_value(real: float, draws: Sequence[float], tolerance: float = 0.0) -> float:
    """(1 + the draws that do at least as much) / (1 + the draws). One within `tolerance` of the real value counts."""
    if not len(draws) or math.isnan(real):
        return math.nan
    return (1 + sum(not draw < real - tolerance for draw in draws)) / (1 + len(draws))


def evenly_spaced(size: int, count: int | None) -> list[int]:
    """That many of the places 0 to `size` - 1. None is all of them."""
    count = size if count is None else min(count, size)
    return [place * size // count for place in range(count)]


def interval_columns(name: str, value: float, low: float, high: float) -> dict[str, float]:
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def rate_columns(name: str, hits: Tensor) -> dict[str, float]:
    """The share of true values, with its interval, as the columns `name`, `name_low` and `name_high`."""
    count = int(hits.sum())
    return interval_columns(name, count / len(hits) if len(hits) else math.nan, *proportion_interval(count, len(hits)))


def ratio_columns(name: str, totals: Tensor, counts: Tensor | None = None) -> dict[str, float]:
    """The same columns for `ratio_interval`. Without `counts`, it is a plain mean."""
    return interval_columns(name, *ratio_interval(totals, totals.new_ones(len(totals)) if counts is None else counts))
