"""`mf.patch_from`: activation patching."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import SITES, Change, Edit, Indices, Owners, Point, Sites, as_sites, listed_positions
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Spelling
from mechfourier.engine.states import Activations, read_activations, readable
from mechfourier.interventions.controls import Controls, Draws, Units, pushes, random_units
from mechfourier.interventions.directions import (
    Applied,
    OnDirections,
    as_directions,
    function_of,
    random_removals,
    removal_of,
    with_function,
)
from mechfourier.interventions.intervention import MODULES, Intervention, data_label, kept_data, moved, unit_axis
from mechfourier.models.backends import Backend
from mechfourier.models.precision import widened
from mechfourier.models.record import settled, suspended


@dataclass(frozen=True)
class _Swap:
    """An edit's function that gives each vector the source's state at the same example and slot.

    Attributes:
        rows: `[example, slot]`: the row of `states` that belongs there, or -1.
        outside: Keeps what lies outside the directions that are patched. None patches whole vectors.
        units: The heads or neurons that it is given at each point. None is all of them.
    """

    states: Mapping[Point, Tensor]
    rows: Tensor
    outside: Applied | None
    units: Units | None

    def __call__(self, x: Tensor, point: Point, owners: Owners) -> Tensor:
        last_slot = self.rows.shape[1] - 1  # It holds no state, and stands for every later one.
        rows = self.rows[owners.examples, owners.slots.clamp(max=last_slot)]
        states = self.states[point]
        source = states[rows.clamp(min=0).to(states.device)].to(widened(x))
        if self.units is not None:
            source = source.index_select(unit_axis(point), torch.tensor(self.units[point], device=source.device))
        if source.shape != x.shape:
            raise InputError(f"The source's states are {list(source.shape[1:])}, and this model's {list(x.shape[1:])}.")
        if self.outside is not None:
            source = source + self.outside(x - source, point)
        # Tokens that are generated after the prompt have no counterpart, and are left alone.
        return torch.where((rows >= 0).to(x.device).reshape(-1, *[1] * (x.ndim - 1)), source, x)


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

    def _describe(self) -> str:
        label = f"patch from #{data_label(self.source)}"
        if isinstance(self.within, OnDirections):
            return f"{label} within ({self.within._describe()})"
        return label if self.within is None else f"{label} within #{fingerprint(self.within)}"

    def _bind(self, backend: Backend) -> Edit:
        points, outside = self._checked_points(backend), None
        if isinstance(self.within, OnDirections):
            outside = Applied(self.within._removal(backend))
        elif self.within is not None:
            outside = Applied(removal_of(self.within))
        # A filter's number space is the patch's too, so that the source and the scores are spelled as it is.
        given = getattr(self.within, "numbers", None)
        numbers = None if given is None else settled(backend, given)
        source = self._source_states(backend, points, numbers)
        states = {point: source[point] for point in points}
        units = None if self.units is None else dict.fromkeys(points, self.units)
        examples, slots = (torch.tensor(values) for values in source._owners)
        rows = torch.full([source._examples, int(slots.max()) + 2], -1)
        rows[examples, slots] = torch.arange(len(slots))
        lengths = tuple((rows >= 0).sum(1).tolist()) if self.positions == "all" else None
        swap = _Swap(states, rows, outside, units)
        return self._edit(backend, swap, numbers=numbers, examples=len(rows), lengths=lengths)

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        swap = function_of(bound)
        assert isinstance(swap, _Swap)
        controls: dict[str, Sequence[Change]] = {}
        if swap.units is not None:
            controls["units"] = self._on_random_units(
                backend, bound, swap, random_units(backend, swap.units, draws, alike=True)
            )
        if swap.outside is not None:
            swaps = [replace(swap, outside=Applied(linear)) for linear in random_removals(swap.outside.linear, draws)]
            controls["directions"] = [with_function(bound, other) for other in swaps]
        return controls | {"push": pushes(bound, draws)}

    def _on_random_units(self, backend: Backend, bound: Edit, swap: _Swap, drawn: list[Units]) -> list[Edit]:
        """A draw may lie in another layer, so the source is read there too. Given activations serve as they can."""
        states = dict(swap.states)
        if unread := tuple({point for units in drawn for point in units} - set(states)):
            states |= self._source_states(backend, unread, bound.numbers)
        return [
            moved(with_function(bound, replace(swap, states=states, units=units)), units)
            for units in drawn
            if units.keys() <= states.keys()
        ]

    def _source_states(self, backend: Backend, points: tuple[Point, ...], numbers: Spelling | None) -> Activations:
        source = self.source
        if not isinstance(source, Activations):
            if isinstance(source, Problems):
                numbers = settled(backend, numbers)
            with suspended(backend):
                source = read_activations(readable(backend, source, numbers=numbers), points, self.positions)
        if source.provenance.get("skip_massive"):
            raise InputError("The source lacks its massive tokens, so its rows do not pair. Read it with them.")
        ours, theirs = listed_positions(self.positions), listed_positions(source.positions)
        if len(ours) != len(theirs) or (ours == ("all",)) != (theirs == ("all",)):
            raise InputError(
                f"The source was read at positions {source.positions}, which do not pair with {self.positions}."
            )
        if len(set(zip(*source._owners, strict=True))) < len(source.index):
            raise InputError("Some of the source's texts are longer than the model's context. Shorten them.")
        if len(set(source._owners[0])) < source._examples:
            raise InputError("Some of the source's examples have no tokens, so there is nothing to patch from.")
        if ours != ("all",) and len(source.index) < len(ours) * source._examples:
            raise InputError(f"Two of the positions {source.positions} are the same token in some row of the source.")
        return source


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
        source: As many other problems, texts or images, which the intact model is run on. Its texts are not masked.
            It may also be the result of `mf.activations`, read at as many positions, which need not be the same ones.
        sites: Where to patch, as in `Intervention`.
        layers: The layers to patch. By default, all.
        positions: The tokens to patch, found in each row of the source and of the data by itself. "all" needs rows of
            equal length. Tokens that are generated after a prompt are not patched.
        units: At the site "head" or "neuron", the ones to patch. By default, all.
        within: Patch only the part that lies in some directions: a `[k, width]` tensor, or a filter such as
            `mf.remove_periods([2, 5])`, for the directions that it removes. The filter's own sites, layers and
            positions play no part.
    """
    return Patch(source, sites, layers, positions, units, within)
