"""Finding which periods of a number some states hold."""

import math
from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL, p_value
from mechfourier.fourier.hidden.planes.quantities import Quantity
from mechfourier.fourier.hidden.waves import PENALTY, Waves, centred, unexplained
from mechfourier.interventions.controls import Draws

MOST_SCANNED_ROWS = 1000
_FOLDS = 5
_FEWEST_VALUES = 10
_FINEST_GRID = 2000
MOST_FOUND = 12
_LEAST_GAIN = 0.3  # Of a period's variance, beyond what the periods already found would give it.
_ROUND_BONUS = 0.02  # So that noise does not turn 10 into 9.98.


def scan_periods(
    states: Iterable[Float[Tensor, "row width"]], quantity: Quantity, draws: Draws, circle: int | None = None
) -> pd.DataFrame:
    """Each candidate `period` with its `r2` in the best of these layers, its `p_value`, and whether it is `found`.

    The R² is cross-validated over values, since a state that merely names its value would let any period be looked
    up. The null shuffles the values among themselves, and takes each draw's best period and layer. Round a
    `circle` of residues only whole frequencies are candidates: a period near one would fit as well, and not close.
    """
    values, which = quantity.values.unique(return_inverse=True)
    if len(values) < _FEWEST_VALUES:
        raise InputError(f"Finding periods needs {_FEWEST_VALUES} different values of {quantity.name}. Give periods=.")
    if circle is None:
        periods = candidates(float(values[-1] - values[0]))
    else:
        periods = tuple(circle / k for k in range(circle // 2, 0, -1))
    waves = Waves(periods, quantity.whole)
    features = waves(values)
    folds = torch.randperm(len(values), generator=torch.Generator().manual_seed(draws.seed_for("folds"))) % _FOLDS
    orders = [torch.arange(len(values)), *draws.each("scan", lambda rng: torch.randperm(len(values), generator=rng))]
    variances = [waves.by_period(centred(features[order][which]).square().sum(0)) for order in orders]

    best = torch.full([len(orders), len(waves.periods)], -math.inf, dtype=torch.float64)
    for layer in states:
        errors = _error_form(layer.double(), which, folds[which]).float()
        for draw, (order, variance) in enumerate(zip(orders, variances, strict=True)):
            own = features[order].float()
            r2 = 1 - waves.by_period((own * (errors @ own)).sum(0)) / variance
            best[draw] = best[draw].maximum(r2.where(variance > 1e-3, -math.inf))
    null = best[1:].amax(1).tolist()
    table = pd.DataFrame({"period": waves.periods, "r2": best[0].nan_to_num(neginf=math.nan).numpy()})
    table["p_value"] = [p_value(r2, null) for r2 in table["r2"]]
    return table.assign(found=table["period"].isin(_distinct(table, waves, features[which])))


def candidates(span: float) -> tuple[float, ...]:
    """Periods up to twice the span: an even grid of frequencies, whole periods, and those of the values' own circle."""
    grid = min(100 * math.ceil(4 * (span + 1) / 100), _FINEST_GRID)
    periods = {grid / k for k in range(1, grid // 2 + 1)}
    periods |= set(map(float, range(2, min(round(span), 100) + 1)))
    if (circle := round(span) + 1) <= _FINEST_GRID // 4:
        periods |= {circle / k for k in range(1, circle // 2 + 1)}
    return tuple(sorted(period for period in periods if period <= 2 * (span + 1)))


def _error_form(
    states: Float[Tensor, "row width"], which: Int[Tensor, " row"], folds: Int[Tensor, " row"]
) -> Float[Tensor, "value value"]:
    """The matrix Q for which fᵀQf is the cross-validated squared error of a ridge regression on any f(value)."""
    one_hot, states = torch.nn.functional.one_hot(which).double(), centred(states)
    products, misses = states @ states.T, torch.empty_like(one_hot)
    for fold in range(_FOLDS):
        known, held_out = folds != fold, folds == fold
        kernel = products[:, known] - products[known][:, known].mean(0)  # Centred on the known rows.
        kernel = kernel - kernel.mean(1, keepdim=True)
        gram = kernel[known]
        gram.diagonal().add_(PENALTY * gram.trace() / states.shape[1] + 1e-12)
        weights = torch.cholesky_solve(centred(one_hot[known]), torch.linalg.cholesky(gram))
        misses[held_out] = kernel[held_out] @ weights + one_hot[known].mean(0) - one_hot[held_out]
    return misses.T @ misses


def _distinct(table: pd.DataFrame, waves: Waves, features: Float[Tensor, "row wave"]) -> list[float]:
    """The periods that beat the null, best first, without those that are only the flank of one already taken."""
    r2, beats_null = torch.tensor(table["r2"].to_numpy()), torch.tensor((table["p_value"] <= LEVEL).to_numpy())
    is_round = torch.tensor([period % 1 == 0 or round(100 / period, 9) % 1 == 0 for period in waves.periods])
    variance = waves.by_period(centred(features).square().sum(0))
    found: list[float] = []
    explained = torch.zeros_like(r2)
    while len(found) < MOST_FOUND and (eligible := beats_null & (r2 - explained >= _LEAST_GAIN)).any():
        found.append(waves.periods[int((r2 + _ROUND_BONUS * is_round).where(eligible, -math.inf).argmax())])
        rest = unexplained(features, features[:, waves.columns(found)])
        explained = 1 - waves.by_period(rest.square().sum(0)) / variance
    return found
