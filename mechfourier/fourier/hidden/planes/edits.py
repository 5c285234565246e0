"""Removing and turning fitted planes, as interventions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import OUTSIDE_BLOCKS, UNIT_SITES, Edit, Point, Positions
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap
from mechfourier.study import Draws, Intervention, Parts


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

    def describe(self) -> str:
        tensors = [(linear.reads, linear.writes, self.centres[point]) for point, linear in self.maps.items()]
        return f"{self.action} #{fingerprint(tensors)}"

    def bind(self, parts: Parts) -> Edit:
        width = next(iter(self.maps.values())).width
        if self.sites[0] not in UNIT_SITES and width != parts.d_model:
            raise InputError(
                f"These planes were fitted in a model {width} wide, but {parts.name} is {parts.d_model} wide. "
                "Fit planes to this model."
            )
        return self._edit(parts, partial(self._apply, self.maps))

    def _apply(self, maps: Mapping[Point, LowRankMap], x: Tensor, point: Point) -> Tensor:
        """A layer's heads count as one vector."""
        vectors = (x.flatten(-2) if point.site == "head" else x).to(torch.promote_types(x.dtype, torch.float32))
        if vectors.shape[-1] != (width := maps[point].width):
            raise InputError(f"These planes are {width} wide, but {point.site!r} is {vectors.shape[-1]} wide.")
        centre = self.centres[point].to(vectors)
        return (centre + maps[point].to(vectors)(vectors - centre)).reshape(x.shape)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class PlaneRemoval(OnPlanes):
    """A projection off some planes. As many random directions, removed around the same mean, are a second control."""

    def controls(self, parts: Parts, bound: Edit, draws: Draws) -> dict[str, Any]:
        by_draw = zip(*(draws.directions(own.width, own.rank) for own in self.maps.values()), strict=True)
        functions = [partial(self._apply, dict(zip(self.maps, removals, strict=True))) for removals in by_draw]
        directions = [replace(bound, function=function, label="random directions") for function in functions]
        return {"directions": directions, "push": draws.pushes(bound)}
