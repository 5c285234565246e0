"""Removing and turning fitted planes, as interventions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import OUTSIDE_BLOCKS, UNIT_SITES, Edit, Point, Positions
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap
from mechfourier.interventions.controls import Controls, Draws, pushes
from mechfourier.interventions.directions import Applied, random_removals
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend


@dataclass(frozen=True)
class _ByPoint:
    """An edit's function with a map of its own at each point. A layer's heads count as one vector."""

    maps: Mapping[Point, Applied]

    def __call__(self, x: Tensor, point: Point) -> Tensor:
        vectors = x.flatten(-2) if point.site == "head" else x
        return self.maps[point](vectors, point).reshape(x.shape)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OnPlanes(Intervention):
    """At each point, a linear map of the deviation from a centre. Its control is a random push of the same length.

    Attributes:
        action: What it does, in words.
    """

    action: str
    maps: Mapping[Point, LowRankMap]
    centres: Mapping[Point, Float[Tensor, " width"]]

    def __init__(
        self, action: str, maps: Mapping[Point, LowRankMap], centres: Mapping[Point, Tensor], position: Positions
    ) -> None:
        site = next(iter(maps)).site
        self._set(action=action, maps=dict(maps), centres=dict(centres))
        layers = None if site in OUTSIDE_BLOCKS else [point.layer or 0 for point in maps]
        self._place((site,), layers, position)  # type: ignore[arg-type]

    def _describe(self) -> str:
        tensors = [(linear.reads, linear.writes, self.centres[point]) for point, linear in self.maps.items()]
        return f"{self.action} #{fingerprint(tensors)}"

    def _bind(self, backend: Backend) -> Edit:
        width = next(iter(self.maps.values())).width
        if self.sites[0] not in UNIT_SITES and width != backend.d_model:
            raise InputError(
                f"These planes were fitted in a model {width} wide, but {backend.name} is {backend.d_model} wide. "
                "Fit planes to this model."
            )
        return self._edit(backend, self._applying(self.maps))

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        return {"push": pushes(bound, draws)}

    def _applying(self, maps: Mapping[Point, LowRankMap]) -> _ByPoint:
        return _ByPoint({point: Applied(linear, self.centres) for point, linear in maps.items()})


@dataclass(frozen=True, init=False, repr=False, eq=False)
class PlaneRemoval(OnPlanes):
    """A projection off some planes. As many random directions, removed around the same mean, are a second control."""

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        by_draw = zip(*(random_removals(linear, draws) for linear in self.maps.values()), strict=True)
        functions = [self._applying(dict(zip(self.maps, removals, strict=True))) for removals in by_draw]
        directions = [replace(bound, function=function, label="random directions") for function in functions]
        return {"directions": directions, "push": pushes(bound, draws)}
