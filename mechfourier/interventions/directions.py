"""Interventions on some directions of the hidden vectors: `mf.remove_directions`, and what filters share with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import SITES, Edit, Indices, Point, Sites, as_sites
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap, null_projection, randomly_placed, span
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.states import mean_states, readable
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import MODULES, Intervention, OnUnits, data_label, kept_data, unit_axis
from mechfourier.models.backends import Parts, backend_of
from mechfourier.models.precision import widened
from mechfourier.models.record import settled, suspended


@dataclass(frozen=True)
class Applied:
    """An edit's function for a linear map, which acts on the deviation from `means` if they are given."""

    linear: "LowRankMap | LearntProjection"
    means: Mapping[Point, Tensor] | None = None
    _placed_means: dict[Any, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, x: Tensor, point: Point) -> Tensor:
        x = widened(x)
        if x.shape[-1] != self.linear.width:
            raise InputError(
                f"The directions are {self.linear.width} wide, but {point.site!r} is {x.shape[-1]} wide. "
                "Give one direction in each row, and transpose a matrix that has them as columns."
            )
        if self.means is None:
            return self._like(x)(x)
        if (key := (point, x.device, x.dtype)) not in self._placed_means:
            with torch.inference_mode(False):
                self._placed_means[key] = self.means[point].to(x, copy=True)
        return self._placed_means[key] + self._like(x)(x - self._placed_means[key])

    def _like(self, x: Tensor) -> LowRankMap:
        if isinstance(self.linear, LearntProjection):
            return self.linear.now().to(x)
        return self.linear.to(x)


@dataclass(frozen=True)
class LearntProjection:
    """The removal of directions that are being trained. It is built anew in each pass, so gradients reach them."""

    directions: Float[Tensor, "*direction width"]

    @property
    def width(self) -> int:
        return self.directions.shape[-1]

    @property
    def rank(self) -> int:
        return removal_of(self.directions.detach()).rank

    def now(self) -> LowRankMap:
        rows = _unit_rows(self.directions)
        # The same span in orthonormal rows: the inverse of nearly parallel ones would not survive single precision.
        basis = span(rows.detach())
        moving = torch.linalg.pinv(rows.detach() @ basis) @ rows
        return LowRankMap(torch.linalg.pinv(moving), moving)


def _applied(edit: Edit) -> Applied:
    applied = function_of(edit)
    assert isinstance(applied, Applied)
    return applied


def with_function(edit: Edit, function: Callable[..., Tensor]) -> Edit:
    """The edit with another function, on the same heads or neurons if it has any."""
    if isinstance(edit.function, OnUnits):
        function = replace(edit.function, function=function)
    return replace(edit, function=function)


def function_of(edit: Edit) -> Callable[..., Tensor]:
    """What an edit does to the vectors, or to the heads or neurons, that it acts on."""
    return edit.function.function if isinstance(edit.function, OnUnits) else edit.function


def random_removals(like: "LowRankMap | LearntProjection", draws: Draws) -> list[LowRankMap]:
    """The same removal in directions that are drawn uniformly. Orthogonal ones of equal rank share their draws."""
    linear = null_projection(_unit_rows(like.directions.detach())) if isinstance(like, LearntProjection) else like
    shape = () if linear.is_orthogonal else (round(float(linear.writes.norm()), 6),)
    return draws.each(("directions", linear.width, linear.rank, *shape), partial(randomly_placed, linear))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OnDirections(Intervention):
    """A linear map of some directions, which leaves the others alone.

    Attributes:
        keep_mean: The data whose mean activation is left as it is, or None.
    """

    keep_mean: Any

    def _keep(self, keep_mean: Any) -> None:
        are_means = isinstance(keep_mean, dict) and all(isinstance(key, Point) for key in keep_mean)
        if isinstance(keep_mean, bool):
            raise InputError("keep_mean= takes the problems or texts to average over, or what Study.mean returned.")
        self._set(keep_mean=dict(keep_mean) if are_means else kept_data("keep_mean", keep_mean))

    def _map(self, backend: Parts) -> LowRankMap | LearntProjection:
        raise NotImplementedError

    def _removal(self, backend: Parts) -> LowRankMap | LearntProjection:
        """The projection that removes the directions that it acts on."""
        return self._map(backend)

    def bind(self, backend: Parts) -> Edit:
        return self._edit_for(backend, self._map(backend))

    def controls(self, backend: Parts, bound: Edit, draws: Draws) -> Controls:
        removals = random_removals(_applied(bound).linear, draws)
        return {
            "directions": [self._remapped(bound, own, "random directions") for own in removals],
            "push": draws.pushes(bound),
        }

    def _edit_for(self, backend: Parts, linear: LowRankMap | LearntProjection, numbers: Numbers = None) -> Edit:
        return self._edit(backend, Applied(linear, self._means(backend, numbers)), numbers=numbers)

    def _means(self, parts: Parts, numbers: Numbers) -> dict[Point, Tensor] | None:
        if (means := self.keep_mean) is None:
            return None
        points, backend = self._checked_points(parts), backend_of(parts.model)
        if not isinstance(means, Mapping):
            spelling = settled(backend, numbers) if isinstance(means, Problems) else None
            with suspended(backend):
                means = mean_states(readable(backend, means, numbers=spelling), points, self.positions)
        if missing := [point for point in points if point not in means]:
            raise InputError(
                f"keep_mean= has no mean for {tuple(missing[0])}. Give Study.mean the same sites and layers."
            )
        if self.units is None:
            return means
        return {point: x.index_select(unit_axis(point), torch.tensor(self.units)) for point, x in means.items()}

    @staticmethod
    def _remapped(bound: Edit, linear: LowRankMap, label: str) -> Edit:
        """What `bind` returned, with another map at the same places and around the same means."""
        return replace(with_function(bound, replace(_applied(bound), linear=linear)), label=label)

    def _mean_label(self) -> list[str]:
        return [] if self.keep_mean is None else [f"keep_mean=#{data_label(self.keep_mean)}"]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Removal(OnDirections):
    """Projects some directions out. `remove_directions` builds these."""

    directions: Float[Tensor, "*direction width"]

    def __init__(
        self,
        directions: Any,
        sites: Sites,
        layers: Indices | None,
        positions: str | Indices,
        units: Indices | None,
        keep_mean: Any,
    ) -> None:
        self._keep(keep_mean)
        self._set(directions=as_directions("directions", directions))
        self._place(as_sites(sites, SITES), layers, positions, units)

    def describe(self) -> str:
        count = len(torch.atleast_2d(self.directions))
        return ", ".join([f"remove {count} directions #{fingerprint(self.directions)}", *self._mean_label()])

    def _map(self, backend: Parts) -> LowRankMap | LearntProjection:
        return removal_of(self.directions)


def as_directions(name: str, given: Any) -> Tensor:
    """One direction or several as a tensor of our own. One that is being trained stays the user's."""
    try:
        directions = _as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}= takes a [k, width] tensor, not {type(given).__name__}.") from error
    if directions.ndim not in (1, 2) or not directions.numel() or directions.is_complex():
        raise InputError(f"{name}= takes a real [k, width] tensor, but its shape is {list(directions.shape)}.")
    if not directions.isfinite().all() or not directions.any():
        raise InputError(f"{name}= must be finite, and not all zero.")
    return directions if directions.requires_grad else directions.cpu().double().clone()


def _as_tensor(given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
        return torch.stack(list(given))
    return torch.from_numpy(np.array(given))  # A copy, since torch takes no array that runs backwards.


def removal_of(directions: Tensor) -> LowRankMap | LearntProjection:
    if directions.requires_grad:
        return LearntProjection(directions)
    return null_projection(_unit_rows(directions))


def _unit_rows(directions: Tensor) -> Float[Tensor, "direction width"]:
    """Of equal length, so that a short direction is not taken for rounding beside a long one."""
    rows = torch.atleast_2d(directions).cpu().double()
    lengths = rows.detach().abs().amax(1, keepdim=True)
    return rows / lengths.where(lengths > 0, 1)


def remove_directions(
    directions: Any,
    *,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    units: Indices | None = None,
    keep_mean: Any = None,
) -> Intervention:
    """Replace each vector by the nearest one that has nothing along these directions.

    Its controls are as many random directions, and a random push of the same length.

    Args:
        directions: A `[k, width]` tensor or array, or one direction. They need not be orthogonal or of unit length.
            If the tensor requires a gradient it is used as it is at each pass, and so can be trained.
        sites: Where to act, as in `Intervention`.
        layers: The layers to act in. By default, all.
        positions: The tokens to act on, as in `Intervention`.
        units: At the site "head" or "neuron", the ones to act on. By default, all.
        keep_mean: Remove only the deviation from the intact model's mean on this data, at the same positions. It may
            also be the means themselves, from `Study.mean`.
    """
    return Removal(directions, sites, layers, positions, units, keep_mean)
