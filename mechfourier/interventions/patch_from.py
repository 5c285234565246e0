"""`mf.patch_from`: activation patching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import (
    OPERANDS,
    SITES,
    Change,
    Edit,
    EveryToken,
    Indices,
    Owners,
    Point,
    Positions,
    Sites,
    as_sites,
    listed_positions,
)
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint
from mechfourier.engine.states import Activations
from mechfourier.interventions.controls import Controls, Draws, Units
from mechfourier.interventions.directions import (
    Applied,
    OnDirections,
    as_directions,
    function_of,
    random_removals,
    removal_of,
    with_function,
)
from mechfourier.interventions.intervention import (
    MODULES,
    Intervention,
    data_label,
    kept_data,
    moved,
    unit_axis,
    unit_index,
)
from mechfourier.interventions.source import Source
from mechfourier.models.backends import Backend
from mechfourier.models.precision import widened
from mechfourier.models.record import settled


@dataclass(frozen=True)
class _Swap:
    """An edit's function that gives each vector the source's state at the same row and slot.

    Attributes:
        outside: Keeps what lies outside the directions that are patched. None patches whole vectors.
        units: The heads or neurons that it is given at each point. None is all of them.
    """

    source: Source
    outside: Applied | None
    units: Units | None

    def __call__(self, x: Tensor, point: Point, owners: Owners) -> Tensor:
        theirs, is_there = self.source.vectors(point, owners)
        if self.units is not None:
            theirs = theirs.index_select(unit_axis(point), unit_index(self.units[point], theirs.device))
        if theirs.shape != x.shape:
            raise InputError(f"The source's states are {list(theirs.shape[1:])}, and this model's {list(x.shape[1:])}.")
        theirs = theirs.to(widened(x))
        if self.outside is not None:
            theirs = theirs + self.outside(x - theirs, point)
        return torch.where(is_there.to(x.device).reshape(-1, *[1] * (x.ndim - 1)), theirs, x)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Patch(Intervention):
    """Gives each row the activations of the same row of a source. `patch_from` builds these."""

    source: Any
    within: OnDirections | Tensor | None

    def __init__(
        self,
        source: Any,
        sites: Sites,
        layers: Indices | None,
        positions: str | Indices,
        units: Indices | None,
        within: Any,
    ) -> None:
        if isinstance(within, Intervention) and not isinstance(within, OnDirections):
            raise InputError(f"within= takes a filter or some directions, and {within!r} has no directions.")
        if within is not None and not isinstance(within, OnDirections):
            within = as_directions("within", within)
        self._set(source=source if isinstance(source, Activations) else kept_data("source", source), within=within)
        self._place(as_sites(sites, SITES), layers, positions, units)

    def describe(self) -> str:
        label = f"patch from #{data_label(self.source)}"
        if isinstance(self.within, OnDirections):
            return f"{label} within ({self.within.describe()})"
        return label if self.within is None else f"{label} within #{fingerprint(self.within)}"

    def bind(self, backend: Backend) -> Edit:
        points, outside = self._checked_points(backend), None
        if isinstance(self.within, OnDirections):
            outside = Applied(self.within._removal(backend))
        elif self.within is not None:
            outside = Applied(removal_of(self.within))
        # A filter's number space is the patch's too, so that the source and the scores are spelled as it is.
        given = getattr(self.within, "numbers", None)
        numbers = None if given is None else settled(backend, given)
        positions = _whole_operands(self.positions)
        source = Source(backend, self.source, positions, numbers)
        if isinstance(self.source, Activations):
            for point in points:
                self.source[point]  # It says what was not read.
        swap = _Swap(source, outside, None if self.units is None else dict.fromkeys(points, self.units))
        return replace(self._edit(backend, swap, numbers=numbers, source=source), positions=positions)

    def controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        swap = function_of(bound)
        assert isinstance(swap, _Swap)
        controls: dict[str, Sequence[Change]] = {}
        if swap.units is not None:
            # A draw may lie in another layer, which given activations serve as they can.
            controls["units"] = [
                moved(with_function(bound, replace(swap, units=units)), units)
                for units in draws.units(backend, swap.units, alike=True)
                if all(map(swap.source.has, units))
            ]
        if swap.outside is not None:
            swaps = [replace(swap, outside=Applied(linear)) for linear in random_removals(swap.outside.linear, draws)]
            controls["directions"] = [with_function(bound, other) for other in swaps]
        return controls | {"push": draws.pushes(bound)}


def _whole_operands(positions: Positions) -> Positions:
    listed = listed_positions(positions)
    if set(listed).isdisjoint(OPERANDS):
        return positions
    return tuple(EveryToken(str(position)) if position in OPERANDS else position for position in listed)


def patch_from(
    source: Any,
    *,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    units: Indices | None = None,
    within: Any = None,
) -> Intervention:
    """Activation patching: row i of whatever is run gets the activations of row i of `source`.

    Its control is a random push of the same length, with `units` also as many random ones, and with `within` as
    many random directions.

    Args:
        source: As many other problems, texts or images. The intact model is run on them just as it is run on the data:
            in the same spelling, in the same pieces, with the same masks, and with the same tokens after a prompt. It
            may also be the result of `mf.activations`, read at as many positions, which need not be the same ones.
        sites: Where to patch, as in `Intervention`.
        layers: The layers to patch. By default, all.
        positions: The tokens to patch, found in each row of the source and of the data by itself. "a" and "b" are every
            token of the operand, and "last" goes on through the answer. The two rows must have as many tokens at each
            position, so "all" needs rows of equal length.
        units: At the site "head" or "neuron", the ones to patch. By default, all.
        within: Patch only the part that lies in some directions: a `[k, width]` tensor, or a filter such as
            `mf.remove_periods([2, 5])`, for the directions that it removes. The filter's own sites, layers and
            positions play no part.
    """
    return Patch(source, sites, layers, positions, units, within)
