"""Interventions on single dimensions of the norms' outputs."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import Controls, Draws, pushes
from mechfourier.interventions.intervention import Intervention, abridged
from mechfourier.models.backends import Backend
from mechfourier.models.record import suspended
from mechfourier.outliers.states import read_tokens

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

    def _describe(self) -> str:
        dims = f"dims {abridged(self.dims)}"
        if self._method == "mean":
            return f"mean {dims} over #{fingerprint(self._argument)}"
        if self._method == "clamp":
            return f"clamp at {self._argument} {dims}"
        return f"zero {dims}"

    def _points(self, backend: Backend) -> tuple[Point, ...]:
        return removal_points(backend, self.layers, self.sites or None)

    def _bind(self, backend: Backend) -> Edit:
        check_below("dims", self.dims, backend.d_model)
        change: Change = zeroed
        if self._method == "mean":
            change = change_for("mean", Samples(backend, self._argument, scored=False), self._points(backend))
        elif self._method == "clamp":
            change = partial(_clamp, self._argument)
        return self._edit(backend, only(self.dims, backend.d_model, change))

    def _controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        groups = drawn_dims(backend, self.dims, len(self.dims), draws)
        functions = [only(dims, backend.d_model, bound.function.change) for dims in groups]
        others = [replace(bound, function=function, label="random dimensions") for function in functions]
        return {"dims": others, "push": pushes(bound, draws)}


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


@dataclass(frozen=True)
class _Only:
    chosen: Tensor
    change: Change

    def __call__(self, x: Tensor, point: Point) -> Tensor:
        return torch.where(self.chosen.to(x.device), self.change(x, point), x)


def only(dims: Iterable[int], width: int, change: Change = zeroed) -> _Only:
    """An edit's function that makes a change to these dimensions alone."""
    chosen = torch.zeros(width, dtype=torch.bool)
    chosen[list(dims)] = True
    return _Only(chosen, change)


def removal(backend: Backend, dims: Iterable[int], points: Sequence[Point], change: Change = zeroed) -> list[Edit]:
    """The condition in which these dimensions are changed at these points."""
    return [Edit(tuple(points), only(dims, backend.d_model, change), "all")]


def removal_points(backend: Backend, layers: Indices | None = None, norms: Sites | None = None) -> tuple[Point, ...]:
    """Where dimensions are removed, with the defaults that `zero_dims` describes."""
    backend.require_unfolded("Work on outlier dimensions")
    present = backend.norm_sites()
    if not present:
        raise InputError(f"{backend.name} has no norms, and dimensions are removed from the norms' outputs.")
    if norms is not None:
        sites = as_sites(norms, NORM_SITES, "norms")
    elif backend.post_norm:
        sites = ("ln2",)
    else:
        usual = ("ln1", "ln2", "ln_final") if layers is None else ("ln1", "ln2")
        sites = tuple(site for site in usual if site in present)
    for site in sites:
        check_choice("norms", site, present)
    if layers is not None and set(sites) <= set(OUTSIDE_BLOCKS):
        raise InputError(f"layers= would have no effect, since {' and '.join(sites)} is in no layer. Leave it out.")
    return backend.points(sites, layers)


def sites_of(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(point.site for point in points))


def by_layer(backend: Backend, points: Sequence[Point]) -> dict[int, list[Point]]:
    """The points of each layer. A final norm counts as the layer after the last."""
    grouped: dict[int, list[Point]] = {}
    for point in points:
        grouped.setdefault(backend.depth(point), []).append(point)
    return dict(sorted(grouped.items()))


def change_for(method: str, samples: Samples, points: Sequence[Point]) -> Change:
    """Zeroing, the mean on these samples, or clipping to the range that the median dimension has on them."""
    check_choice("method", method, METHODS)
    if method == "zero":
        return zeroed

    def work(batch: SampleBatch) -> Tally:
        tokens = read_tokens(batch, points)
        tally = Tally({"count": torch.tensor(len(tokens))})
        for point, x in tokens.states.items():
            tally.sums[point] = x.double().sum(0)
            tally.maxima[point] = x.abs().amax(0)
        return tally

    unmasked = copy.copy(samples)
    unmasked.scored = False
    with suspended(samples.backend):
        total = unmasked.total(work, "Norm outputs")
    if method == "mean":
        means = {point: total.sums[point] / total.sums["count"] for point in points}
        return lambda x, point: means[point].to(x)
    limits = {point: float(largest.median()) for point, largest in total.maxima.items()}
    return lambda x, point: x.clamp(-limits[point], limits[point])


def checked_dims(backend: Backend, dims: Indices) -> list[int]:
    chosen = list(as_indices("dims", dims))
    if not chosen:
        raise InputError("dims= is empty. If find_outliers found none, there is nothing to analyse.")
    check_below("dims", chosen, backend.d_model)
    return chosen


def drawn_dims(backend: Backend, real: Sequence[int], size: int, draws: Draws) -> list[list[int]]:
    """Different random sets of `size` dimensions, with none of `real` in them if enough others exist."""
    key, others = ("dims", tuple(real), size), sorted(set(range(backend.d_model)) - set(real))
    if len(others) < size:
        return draws.subsets(key, range(backend.d_model), size, real)
    return draws.subsets(key, others, size)


def control_dims(backend: Backend, real: Sequence[int], draws: Draws) -> list[int]:
    """One other dimension for each draw."""
    return [dim for (dim,) in drawn_dims(backend, real, 1, draws) if dim not in real]
