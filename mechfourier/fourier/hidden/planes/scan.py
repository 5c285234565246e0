"""Finding which periods of a number some states hold."""

import math
from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens, p_values, scrambles
from mechfourier.fourier.hidden.waves import Waves, centred, unexplained

MOST_FOUND = 12
_FEWEST_VALUES = 10
_FINEST_GRID = 2000
_LEAST_GAIN = 0.3  # Of a period's variance, beyond what the tokens or the periods already found would give it.
_ROUND_BONUS = 0.02  # So that noise does not turn 10 into 9.98.


def scan_periods(
    states: Iterable[Float[Tensor, "row width"]],
    numbers: Float[Tensor, " row"],
    tokens: Tokens,
    controls: int,
    seed: int,
    circle: int | None = None,
) -> pd.DataFrame:
    """Each candidate `period` with its best `r2` in these layers, its `token_r2` and `p_value`, and if it is `found`.

    Whole values are held out, since a state that merely names its value would let any period be looked up. Round a
    `circle` of residues only whole frequencies are candidates: a period near one would fit as well, and not close.
    """
    (values, which), generator = numbers.unique(return_inverse=True), torch.Generator().manual_seed(seed)
    if len(values) < _FEWEST_VALUES:
        raise InputError(
            f"Finding periods needs {_FEWEST_VALUES} different values, and there are {len(values)}. Give periods=."
        )
    if circle is None:
        periods = candidates(float(values[-1] - values[0]))
    else:
        periods = tuple(circle / k for k in range(circle // 2, 0, -1))
    folds, one_hot = Folds.of(which.tolist(), generator).rows, torch.nn.functional.one_hot(which).double()
    fits = [Ridge(layer).without(folds) for layer in states]
    orders = scrambles(len(values), controls, generator)
    # Unfitted, the misses are the deviations from the mean, so the first errors are the variances.
    misses = [centred(one_hot), *(fit.misses(one_hot) for fit in (*fits, *tokens.fits(folds)))]
    variance, *errors = wave_errors(torch.stack([own.T @ own for own in misses]), values, orders, periods)
    r2 = (1 - torch.stack(errors) / variance).where(variance > 1e-3, math.nan)
    best, by_tokens = r2[: len(fits)].amax(0), r2[len(fits) :, 0].amax(0).clamp(min=0)
    table = pd.DataFrame({"period": periods, "r2": best[0], "token_r2": by_tokens, "p_value": p_values(best)})
    waves = Waves(periods, whole=False)
    return table.assign(found=table["period"].isin(_distinct(table, waves, waves(numbers))))


def candidates(span: float) -> tuple[float, ...]:
    """Periods up to twice the span: an even grid of frequencies, whole periods, and those of the values' own circle."""
    grid = min(100 * math.ceil(4 * (span + 1) / 100), _FINEST_GRID)
    periods = {grid / k for k in range(1, grid // 2 + 1)}
    periods |= set(map(float, range(2, min(round(span), 100) + 1)))
    if (circle := round(span) + 1) <= _FINEST_GRID // 4:
        periods |= {circle / k for k in range(1, circle // 2 + 1)}
    return tuple(sorted(period for period in periods if period <= 2 * (span + 1)))


def wave_errors(
    forms: Float[Tensor, "form value value"],
    values: Float[Tensor, " value"],
    orders: Int[Tensor, "order value"],
    periods: tuple[float, ...],
) -> Float[Tensor, "form order period"]:
    """cᵀQc + sᵀQs for each matrix Q, where c and s are a period's cosine and sine of the values in some order.

    That is the sum of Q·cos(2π·distance/period), so Q is first summed by the distance between its two values.
    """
    distances, place = (values[:, None] - values).abs().unique(return_inverse=True)
    totals = forms.new_zeros(len(forms), len(distances))
    by_distance = torch.stack([totals.index_add(1, place[o][:, o].flatten(), forms.flatten(1)) for o in orders], dim=1)
    parts = torch.tensor(periods, dtype=torch.float64).split(max(2**24 // len(distances), 1))
    return torch.cat([by_distance @ (2 * math.pi * distances[:, None] / part).cos() for part in parts], dim=-1)


def _distinct(table: pd.DataFrame, waves: Waves, features: Float[Tensor, "row wave"]) -> list[float]:
    """The periods that beat the null, best first, without those that are only the flank of one already taken."""
    r2, by_tokens, p = torch.tensor(table[["r2", "token_r2", "p_value"]].to_numpy()).T
    is_round = torch.tensor([period % 1 == 0 or round(100 / period, 9) % 1 == 0 for period in waves.periods])
    variance = waves.by_period(centred(features).square().sum(0))
    found: list[float] = []
    explained = by_tokens
    while len(found) < MOST_FOUND and (eligible := (p <= LEVEL) & (r2 - explained >= _LEAST_GAIN)).any():
        found.append(waves.periods[int((r2 + _ROUND_BONUS * is_round).where(eligible, -math.inf).argmax())])
        rest = unexplained(features, features[:, waves.columns(found)])
        explained = by_tokens.maximum(1 - waves.by_period(rest.square().sum(0)) / variance)
    return found
