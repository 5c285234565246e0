"""Interventions in Fourier space: filters that remove components, and steering that turns them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Edit, Indices, Point, Sites, as_sites
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap, null_projection, rotation, span
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.interventions.controls import Controls, Draws, pushes
from mechfourier.interventions.directions import OnDirections, with_map
from mechfourier.models.backends import Backend, backend_of

Chooser = Callable[[NumberSpace], list[int]]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Filter(OnDirections):
    """Replaces each vector by the nearest one in which some components are zero. `low_pass` and its kin build these.

    Its controls are as many random directions, as many random components, and a random push of the same length.
    """

    convention: str
    numbers: Numbers
    _label: str
    _choose: Chooser

    def __init__(
        self,
        label: str,
        choose: Chooser,
        sites: Sites,
        layers: Indices | None,
        positions: str | Indices,
        convention: str,
        numbers: Numbers,
        keep_mean: Problems | None,
    ) -> None:
        check_choice("convention", convention, CONVENTIONS)
        if keep_mean is not None and not isinstance(keep_mean, Problems):
            raise InputError("keep_mean= takes the problems to average over, such as mf.addition().validation[:256].")
        self._place(as_sites(sites, (*STREAM_SITES, "embed")), layers, positions)
        if keep_mean is not None and self.positions != "last":
            raise InputError("keep_mean= averages the last position, so it needs positions='last'.")
        numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers  # type: ignore[union-attr]
        numbers = list(numbers) if isinstance(numbers, list) else numbers
        self._set(_label=label, _choose=choose, convention=convention, numbers=numbers, keep_mean=keep_mean)

    def components(self, model: Any) -> list[int]:
        """The components that it acts on."""
        return self._choose(self._space(backend_of(model)))

    def basis(self, model: Any) -> Float[Tensor, "d_model rank"]:
        """Orthonormal columns spanning the directions that it acts on, in at least fp32 on the model's device."""
        backend = backend_of(model)
        space = self._space(backend)
        directions = span(constraint(space, self._choose(space)))
        return directions.to(backend.device, torch.promote_types(backend.dtype, torch.float32), copy=True)

    def _describe(self) -> str:
        parts = [self._label]
        if self.convention != "exact":
            parts.append(f"convention={self.convention}")
        if isinstance(self.numbers, list | tuple):
            parts.append(f"numbers=[{len(self.numbers)} tokens #{fingerprint(self.numbers)}]")
        elif self.numbers is not None:
            parts.append(f"numbers={self.numbers}")
        return ", ".join(parts + self._mean_label())

    def _space(self, backend: Backend) -> NumberSpace:
        return NumberSpace(backend, self.numbers, self.convention)

    def _map_of(self, space: NumberSpace, components: list[int]) -> LowRankMap:
        """What it would do to these components."""
        return null_projection(constraint(space, components))

    def _removal(self, backend: Backend) -> LowRankMap:
        space = self._space(backend)
        return null_projection(constraint(space, self._choose(space)))

    def _bind(self, backend: Backend) -> Edit:
        space = self._space(backend)
        return self._edit_for(backend, self._map_of(space, self._choose(space)), space.spelling)

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        general = super()._controls(backend, bound, draws)
        return {
            "directions": general["directions"],
            "components": self._on_random_components(backend, bound, draws),
            "push": general["push"],
        }

    def _on_random_components(self, backend: Backend, bound: Edit, draws: Draws) -> list[Edit]:
        space = NumberSpace(backend, bound.numbers, self.convention)
        chosen = self._choose(space)
        key = ("components", space.cycle, tuple(chosen))
        groups = draws.subsets(key, space.components, len(chosen), chosen)
        return [with_map(bound, self._map_of(space, group), "random components") for group in groups]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Steering(Filter):
    """Turns components' phases so that their waves move along the number line. `steer` builds these."""

    shift: float

    def __init__(self, shift: float, label: str, *arguments: Any) -> None:
        super().__init__(f"steer {label} by {shift:+}", *arguments)
        self._set(shift=shift)

    def _points(self, backend: Backend) -> tuple[Point, ...]:
        return steering_points(backend, self.sites, self.layers)

    def _map_of(self, space: NumberSpace, components: list[int]) -> LowRankMap:
        return turning(space, components, self.shift)

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        return {"components": self._on_random_components(backend, bound, draws), "push": pushes(bound, draws)}


def steering_points(backend: Backend, sites: tuple[str, ...], layers: Indices | None) -> tuple[Point, ...]:
    # The residual carries a turn onward, so turning it in every layer would move the answer once for each.
    return backend.points(sites, backend.n_layers - 1 if layers is None and "resid" in sites else layers)


def constraint(space: NumberSpace, components: list[int]) -> Float[Tensor, "row d_model"]:
    """The rows that a filter must bring to zero. A filter that would leave nothing is refused."""
    rows = space.rows_of(components)
    # A LayerNorm cannot see the mean, so a remainder along that one direction is nothing too.
    visible = rows.shape[1] - (space.readout.centres and space.convention == "exact")
    if len(rows) >= visible and span(rows).shape[1] >= visible:
        raise InputError(
            f"This filter removes {len(rows)} directions, but the model is only {rows.shape[1]} wide, so nothing "
            "would be left. Remove fewer components, or pass a smaller numbers=."
        )
    return rows


def turning(space: NumberSpace, components: list[int], shift: float) -> LowRankMap:
    constraint(space, components)
    chosen = torch.tensor(components) - 1
    return rotation(space.rows[chosen], -2 * math.pi * shift / space.periods[chosen])
