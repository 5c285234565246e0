"""The linear maps behind filters: removing waves, holding others fixed, turning them, and what leaks."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.projection import LowRankMap, holding_projection, null_projection, rotation, separation, span
from mechfourier.fourier.space import Frequencies, NumberSpace, between_bins, bins_among
from mechfourier.fourier.transform import component_rows

_LEAST_SEPARATION = 0.1
"""Below this, holding some waves could make the change ten times as long as the plain removal's."""

Frequency = TypeVar("Frequency", bound=float)


def constraint(space: NumberSpace, frequencies: Frequencies) -> Float[Tensor, "row d_model"]:
    """The rows that a filter must bring to zero. A filter that would leave nothing is refused."""
    rows = space.rows_of(frequencies)
    visible = rows.shape[1]
    if space.readout.centres and space.convention == "exact":
        visible -= 1  # A LayerNorm cannot see the mean, so a remainder along that one direction is nothing too.
    if len(rows) >= visible and span(rows).shape[1] >= visible:
        raise InputError(
            f"This filter removes {len(rows)} directions, but the model is only {rows.shape[1]} wide, so nothing "
            "would be left. Remove fewer components, or pass a smaller numbers=."
        )
    return rows


def other_than(frequencies: Sequence[Frequency], these: Frequencies) -> list[Frequency]:
    """The waves that are more than half a bin from all of `these`."""
    return [k for k in frequencies if all(abs(k - other) > 0.5 for other in these)]


def can_hold(space: NumberSpace, removed: Frequencies, held: Frequencies) -> bool:
    return not held or separation(space.rows_of(removed), space.rows_of(held)) >= _LEAST_SEPARATION


def removal(space: NumberSpace, removed: Frequencies, held: Frequencies = ()) -> LowRankMap:
    """The smallest change that brings some waves to zero, and leaves the `held` ones as they are."""
    rows = constraint(space, removed)
    return holding_projection(rows, space.rows_of(held)) if held else null_projection(rows)


def turning(space: NumberSpace, frequencies: Frequencies, shift: float) -> LowRankMap:
    """The smallest change that moves these waves along the number line."""
    constraint(space, frequencies)
    return rotation(space.coefficient_rows(frequencies), angles_of(space, frequencies, shift))


def angles_of(space: NumberSpace, frequencies: Frequencies, shift: float) -> Float[Tensor, " wave"]:
    """How far each wave's coefficient turns when the wave moves by `shift`."""
    return -2 * math.pi * shift * torch.tensor(frequencies, dtype=torch.float64) / space.cycle


def leakage(space: NumberSpace, named: Frequencies, linear: LowRankMap, vectors: Tensor | None = None) -> float:
    """The share of the power of a map's change to the spectrum that lies outside the named waves.

    It is that of these vectors, or else of a random one.
    """
    change = linear.change_in(space.rows.flatten(0, 1))
    if vectors is not None:
        change = vectors @ change
    elsewhere = torch.ones(len(space.components), 2, dtype=torch.bool)
    elsewhere[[k - 1 for k in bins_among(named)]] = False
    power = change.square().sum(0)
    leaked = power[elsewhere.flatten()].sum()
    if between := between_bins(named):
        spectra = component_rows(space.waves(between).flatten(0, 1).T, space.convention)
        leaked -= (change[:, elsewhere.flatten()] @ span(spectra[elsewhere].T)).square().sum()
    return float(leaked.clamp(min=0) / power.sum()) if power.any() else 0.0
