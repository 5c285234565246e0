"""The linear maps behind filters: removing waves, holding others fixed, turning them, and what leaks."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.projection import LowRankMap, holding, null_projection, separation, span, sparing, turned
from mechfourier.fourier.space import Frequencies, NumberSpace, between_bins, bins_among
from mechfourier.fourier.transform import component_rows

_LEAST_SEPARATION = 0.1
"""Below this, holding some waves could make the change ten times as long as the plain removal's."""
_PENALTY = 10
"""What a change to the other waves costs beside the change's own length, for a readout scaled to unit size."""

Held = Frequencies | None
"""The waves that must not change at all, or None to spare all the others as far as that is cheap."""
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


def can_hold(space: NumberSpace, removed: Frequencies, held: Held) -> bool:
    return not held or separation(space.rows_of(removed), space.rows_of(held)) >= _LEAST_SEPARATION


def removal(space: NumberSpace, frequencies: Frequencies, held: Held) -> LowRankMap:
    """The change that brings some waves to zero. With nothing held it is the orthogonal projection."""
    rows = constraint(space, frequencies)
    if (held is not None and not held) or not rows.any():
        return null_projection(rows)
    basis = span(rows)
    return LowRankMap(basis, _writers(space, basis.T, frequencies, held))


def turning(space: NumberSpace, frequencies: Frequencies, shift: float, held: Held) -> LowRankMap:
    """The change that moves these waves along the number line."""
    constraint(space, frequencies)
    rows = space.coefficient_rows(frequencies)
    change = rows - turned(rows, angles_of(space, frequencies, shift))
    return LowRankMap(change.flatten(0, 1).T, _writers(space, rows.flatten(0, 1), frequencies, held))


def _writers(
    space: NumberSpace, rows: Float[Tensor, "row d_model"], named: Frequencies, held: Held
) -> Float[Tensor, "row d_model"]:
    """For each of the named waves' rows, the vector to add that raises it by 1."""
    if held is not None:
        return holding(rows, space.rows_of(held) if held else torch.zeros_like(rows))
    # The named waves' change is fixed, so penalising them too alters nothing, and all filters share one factorisation.
    every = space.rows.flatten(0, 1)
    total = float(every.square().sum())
    others = max(total - float(space.rows_of(named).square().sum()), 1e-4 * total) or 1.0
    return sparing(rows, every, _PENALTY * every.shape[1] / others)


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
