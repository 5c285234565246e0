"""Interventions on single dimensions of the norms' outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import (
    NORM_SITES,
    OUTSIDE_BLOCKS,
    Edit,
    Indices,
    Point,
    Sites,
    as_indices,
    as_sites,
    check_below,
)
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.fingerprint import fingerprint
from mechfourier.study import Batch, Draws, Intervention, Parts, Study, Tally

METHODS = ("zero", "mean", "clamp")
Change = Callable[[Tensor, Point], Tensor]
"""What every dimension would become. Only the chosen ones do."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class DimEdit(Intervention):
    """Changes some dimensions after the norms' gain and bias. `zero_dims` and its kin build these.

    Its controls do the same to as many random dimensions, and push each vector as far in a random direction.
    """

    dims: tuple[int, ...]
    _method: str
    _argument: Any
    """The data to average over, or the limit to clip at."""

    def __init__(
        self, method: str, dims: Indices, layers: Indices | None, norms: Sites | None, argument: Any = None
    ) -> None:
        self._set(dims=as_indices("dims", dims), _method=method, _argument=argument)
        self._place(() if norms is None else as_sites(norms, NORM_SITES, "norms"), layers, "all")

    def describe(self) -> str:
        dims = (
            f"dims {list(self.dims)}" if len(self.dims) <= 16 else f"{len(self.dims):,} dims #{fingerprint(self.dims)}"
        )
        if self._method == "mean":
            return f"mean {dims} over #{fingerprint(self._argument)}"
        if self._method == "clamp":
            return f"clamp at {self._argument} {dims}"
        return f"zero {dims}"

    def _points(self, parts: Parts) -> tuple[Point, ...]:
        return removal_points(parts, self.layers, self.sites or None)

    def bind(self, parts: Parts) -> Edit:
        check_below("dims", self.dims, parts.d_model)
        change: Change = zeroed
        if self._method == "mean":
            change = change_for("mean", Study(parts.model, self._argument), self._points(parts))
        elif self._method == "clamp":
            change = partial(_clamp, self._argument)
        return self._edit(parts, _Only(self.dims, change))

    def controls(self, parts: Parts, bound: Any, draws: Draws) -> dict[str, Any]:
        groups = drawn_dims(parts, self.dims, len(self.dims), draws)
        others = [removal(dims, bound.points, bound.function.change) for dims in groups]
        return {"dims": others, "push": draws.pushes(bound)}


def zero_dims(dims: Indices, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Remove dimensions, exactly as setting their gain and bias to zero would.

    Args:
        dims: The dimensions to remove.
        layers: The layers to act in. By default, all.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". In a post-norm model
            such as BERT the default is each block's output norm, "ln2". In a pre-norm model it is both norms of each
            block, and the final norm too unless `layers` is given.
    """
    return DimEdit("zero", dims, layers, norms)


def mean_dims(dims: Indices, data: Any, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Replace dimensions of the norms' outputs by their mean in the intact model.

    Args:
        dims: The dimensions to replace.
        data: The texts, images or audio over which each norm's mean is taken.
        layers: The layers to act in. By default, all.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". The default is that
            of `zero_dims`.
    """
    return DimEdit("mean", dims, layers, norms, data)


def clamp_dims(dims: Indices, limit: float, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Clip dimensions of the norms' outputs to between `-limit` and `limit`.

    Args:
        dims: The dimensions to clip.
        limit: The largest magnitude that they may have.
        layers: The layers to act in. By default, all.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". The default is that
            of `zero_dims`.
    """
    if not isinstance(limit, int | float) or not limit >= 0:
        raise InputError(f"limit={limit!r} must be a number of 0 or more.")
    return DimEdit("clamp", dims, layers, norms, limit)


def zeroed(x: Tensor, _point: Point) -> Tensor:
    return x.new_zeros(())


def _clamp(limit: float, x: Tensor, _point: Point) -> Tensor:
    return x.clamp(-limit, limit)


@dataclass
class _Only:
    """An edit's function that makes a change to some dimensions alone."""

    dims: Sequence[int]
    change: Change
    _chosen: dict[torch.device, Tensor] = field(default_factory=dict, init=False)

    def __call__(self, x: Tensor, point: Point) -> Tensor:
        if x.device not in self._chosen:
            with torch.inference_mode(False):
                chosen = torch.isin(torch.arange(x.shape[-1]), torch.tensor(self.dims, dtype=torch.long))
                self._chosen[x.device] = chosen.to(x.device)
        return torch.where(self._chosen[x.device], self.change(x, point), x)


def removal(dims: Sequence[int], points: Sequence[Point], change: Change = zeroed) -> Edit:
    """These dimensions, changed at these points."""
    return Edit(tuple(points), _Only(dims, change), "all")


def removal_points(parts: Parts, layers: Indices | None = None, norms: Sites | None = None) -> tuple[Point, ...]:
    """Where dimensions are removed, with the defaults that `zero_dims` describes."""
    parts.require_unfolded("Work on outlier dimensions")
    present = parts.norm_sites()
    if not present:
        raise InputError(f"{parts.name} has no norms, and dimensions are removed from the norms' outputs.")
    if norms is not None:
        sites = as_sites(norms, NORM_SITES, "norms")
    elif parts.post_norm:
        sites = ("ln2",)
    else:
        usual = ("ln1", "ln2", "ln_final") if layers is None else ("ln1", "ln2")
        sites = tuple(site for site in usual if site in present)
    for site in sites:
        check_choice("norms", site, present)
    if layers is not None and set(sites) <= set(OUTSIDE_BLOCKS):
        raise InputError(f"layers= would have no effect, since {' and '.join(sites)} is in no layer. Leave it out.")
    return parts.points(sites, layers)


def sites_of(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(point.site for point in points))


def by_layer(parts: Parts, points: Sequence[Point]) -> dict[int, list[Point]]:
    """The points of each layer. A final norm counts as the layer after the last."""
    grouped: dict[int, list[Point]] = {}
    for point in points:
        grouped.setdefault(parts.depth(point), []).append(point)
    return dict(sorted(grouped.items()))


def change_for(method: str, study: Study, points: Sequence[Point]) -> Change:
    """Zeroing, the mean on this data, or clipping to the range that the median dimension has on it."""
    check_choice("method", method, METHODS)
    if method == "zero":
        return zeroed

    def largest(batch: Batch) -> Tally:
        return Tally(maxima={point: x.abs().amax(0) for point, x in batch.items()})

    with study.bare():
        if method == "mean":
            means = study.mean(sites=points, positions="all")
            return lambda x, point: means[point].to(x)
        maxima = study.total(largest, sites=points, positions="all", label="Norm outputs").maxima
    limits = {point: float(own.median()) for point, own in maxima.items()}
    return lambda x, point: x.clamp(-limits[point], limits[point])


def checked_dims(parts: Parts, dims: Indices) -> list[int]:
    chosen = list(as_indices("dims", dims))
    if not chosen:
        raise InputError("dims= is empty. If find_outliers found none, there is nothing to analyse.")
    check_below("dims", chosen, parts.d_model)
    return chosen


def drawn_dims(parts: Parts, real: Sequence[int], size: int, draws: Draws) -> list[list[int]]:
    """Different random sets of `size` dimensions, with none of `real` in them if enough others exist."""
    key, others = ("dims", tuple(real), size), sorted(set(range(parts.d_model)) - set(real))
    if len(others) < size:
        return draws.subsets(key, range(parts.d_model), size, real)
    return draws.subsets(key, others, size)
