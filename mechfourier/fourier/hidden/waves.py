"""Waves of a number, and the linear algebra that finds them in hidden states. No model is involved."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from reprlib import repr as brief

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import as_list
from mechfourier.core.errors import InputError
from mechfourier.fourier.space import Periods

MOST_PERIODS = 64
PENALTY = 0.01
"""The ridge penalty, as a share of the mean eigenvalue of XᵀX."""
_ROUNDING = 1e-6  # States have single precision at best.


def as_periods(given: Periods) -> tuple[float, ...]:
    """One period or several, without repeats."""
    periods = as_list("periods", given)
    is_valid = all(isinstance(period, Real) and 2 <= float(period) < math.inf for period in periods)
    if not periods or not is_valid:
        raise InputError(f"periods={brief(given)} must list periods of 2 or more.")
    if len(periods) > MOST_PERIODS:
        raise InputError(f"periods= lists {len(periods):,} periods; the limit is {MOST_PERIODS}.")
    return tuple(dict.fromkeys(map(float, periods)))


def with_frequencies(table: pd.DataFrame, circle: int | None) -> pd.DataFrame:
    """The table with each period's frequency beside it, if the number lies on a circle of this many residues."""
    if circle is None or "period" not in table:
        return table
    table = table.copy()
    table.insert(table.columns.get_loc("period"), "frequency", (circle / table["period"]).round().astype(int))
    return table


def named(periods: Iterable[float]) -> str:
    return ", ".join(f"{period:.4g}" for period in periods)


@dataclass(frozen=True)
class Waves:
    """A cosine and a sine for each period, as columns in that order.

    Attributes:
        whole: The values are whole numbers. The sine of period 2 is then zero, and is left out.
    """

    periods: tuple[float, ...]
    whole: bool = True

    def __call__(self, values: Float[Tensor, " row"]) -> Float[Tensor, "row wave"]:
        periods = torch.tensor(self.periods, dtype=torch.float64)
        angles = 2 * math.pi * (values.double()[:, None] % periods) / periods
        return torch.stack([angles.cos(), angles.sin()], dim=-1)[:, self._kept]

    @property
    def owners(self) -> Tensor:
        """For each column, the place of its period in `periods`."""
        return self._kept.nonzero()[:, 0]

    def columns(self, periods: Sequence[float]) -> list[int]:
        return [column for column, owner in enumerate(self.owners.tolist()) if self.periods[owner] in periods]

    def by_period(self, by_wave: Float[Tensor, "*batch wave"]) -> Float[Tensor, "*batch period"]:
        """The sum over each period's columns."""
        totals = by_wave.new_zeros(*by_wave.shape[:-1], len(self.periods))
        return totals.index_add(-1, self.owners, by_wave)

    def turn(self, shift: float, periods: Sequence[float]) -> Float[Tensor, "wave wave"]:
        """The matrix that takes these periods' waves of v to those of v + shift, and leaves the others alone."""
        blocks = []
        for period, size in zip(self.periods, self._kept.sum(1).tolist(), strict=True):
            angle = 2 * math.pi * (shift % period) / period if period in periods else 0.0
            cos, sin = math.cos(angle), math.sin(angle)
            blocks.append(torch.tensor([[cos, sin], [-sin, cos]], dtype=torch.float64)[:size, :size])
        return torch.block_diag(*blocks)

    def r2(self, actual: Float[Tensor, "*batch row wave"], predicted: Tensor) -> Float[Tensor, "*batch period"]:
        """The share of each period's variance that a prediction explains. It is NaN where there is none."""
        errors = self.by_period((actual - predicted).square().sum(-2))
        variance = self.by_period((actual - actual.mean(-2, keepdim=True)).square().sum(-2))
        return torch.where(variance > _ROUNDING, 1 - errors / variance, torch.nan)

    @property
    def _kept(self) -> Tensor:
        has_sine = torch.tensor([not (self.whole and period == 2) for period in self.periods], dtype=torch.bool)
        return torch.stack([torch.ones_like(has_sine), has_sine], dim=1)


def moments(states: Float[Tensor, "row width"], waves: Float[Tensor, "row wave"]) -> Float[Tensor, "all all"]:
    """All that a fit needs: the products of the columns [1, states, waves], in float64. Those of batches add up."""
    columns = torch.cat([waves.new_ones(len(waves), 1), states.cpu().double(), waves], dim=1)
    return columns.T @ columns


def ridge_of(products: Float[Tensor, "all all"], width: int) -> tuple[Tensor, Tensor, Tensor]:
    """From `moments`: the mean state, the centred XᵀF, and the ridge regression of F on X, or 0 if X is constant."""
    mean = products[0, 1:] / products[0, 0]
    deviations = (products[1:, 1:] - torch.outer(products[0, 1:], mean))[:width]
    gram, covariation = deviations[:, :width], deviations[:, width:]
    if gram.trace() <= _ROUNDING**2 * products.diagonal()[1 : width + 1].sum():
        return mean[:width], covariation, torch.zeros_like(covariation)
    gram.diagonal().add_(PENALTY * gram.diagonal().mean())
    return mean[:width], covariation, torch.cholesky_solve(covariation, torch.linalg.cholesky(gram))


def centred(rows: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
    return rows - rows.mean(0)


def writer_of(
    features: Float[Tensor, "row wave"], covariation: Float[Tensor, "width wave"]
) -> Float[Tensor, "wave width"]:
    """Where the features are written: the least squares of the states on them, from their centred XᵀF."""
    deviations = centred(features)
    return torch.linalg.pinv(deviations.T @ deviations, hermitian=True) @ covariation.T


def reader_of(writer: Float[Tensor, "wave width"], ridge: Float[Tensor, "width wave"]) -> Float[Tensor, "width wave"]:
    """The ridge regression, rescaled to read back exactly what the writer writes, as far as it writes anything."""
    return ridge @ torch.linalg.pinv(writer @ ridge, atol=_ROUNDING)


def unexplained(targets: Float[Tensor, "row target"], by: Float[Tensor, "row wave"]) -> Float[Tensor, "row target"]:
    """What is left of the targets after their least squares on some waves and a constant."""
    targets, by = centred(targets), centred(by)
    return targets - by @ (torch.linalg.pinv(by, atol=_ROUNDING) @ targets)
