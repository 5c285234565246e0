"""Interventions on single dimensions of the norms' outputs."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Point, as_indices, check_below
from mechfourier.core.errors import InputError, check_choice
from mechfourier.models.anatomy import NORM_SITES, Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.hooks import suspended
from mechfourier.models.samples import SampleBatch, Samples
from mechfourier.outliers.states import read_states, real_positions
from mechfourier.patching import Intervention, Sites, as_sites

RANDOM_DIMS = 10
"""How many controls an analysis takes where they cost no extra pass."""
METHODS = ("zero", "mean", "clamp")
Change = Callable[[Tensor, Point], Tensor]
"""What every dimension would become. Only the chosen ones do."""


class DimEdit(Intervention):
    """Changes some dimensions after the norms' gain and bias. `zero_dims` and its kin build these."""

    def __init__(
        self,
        method: str,
        dims: Indices,
        layers: Indices | None,
        norms: Sites | None,
        change: Callable[[Anatomy, tuple[Point, ...]], Change],
    ) -> None:
        self.dims, self._change = as_indices("dims", dims), change
        self._place(f"{method} dims {list(self.dims)}", norms, layers, "all", NORM_SITES)

    def _points(self, anatomy: Anatomy) -> tuple[Point, ...]:
        return removal_points(anatomy, self.layers, self.sites or None)

    def _bind(self, anatomy: Anatomy) -> Edit:
        check_below("dims", self.dims, anatomy.d_model)
        return self._edit(anatomy, only(self.dims, anatomy.d_model, self._change(anatomy, self._points(anatomy))))


def zero_dims(dims: Indices, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Remove dimensions, exactly as setting their gain and bias to zero would.

    Args:
        dims: The dimensions.
        layers: By default, all.
        norms: Any of "ln1", "ln2", "ln_final" and "embed_ln". In a post-norm model such as BERT the default is each
            block's output norm, "ln2". In a pre-norm model it is both norms of each block, and the final norm too
            unless `layers` is given.
    """
    return DimEdit("zero", dims, layers, norms, lambda _anatomy, _points: _zero)


def mean_dims(dims: Indices, data: Any, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Replace dimensions by their mean over `data` in the intact model. Other options as in `zero_dims`."""

    def change(anatomy: Anatomy, points: tuple[Point, ...]) -> Change:
        return change_for("mean", Samples(anatomy, data, scored=False), points)

    return DimEdit("mean", dims, layers, norms, change)


def clamp_dims(dims: Indices, limit: float, *, layers: Indices | None = None, norms: Sites | None = None) -> DimEdit:
    """Clip dimensions to between `-limit` and `limit`. Other options as in `zero_dims`."""
    if not isinstance(limit, int | float) or not limit >= 0:
        raise InputError(f"limit={limit!r} must be a number of 0 or more.")
    return DimEdit(f"clamp at {limit:g}", dims, layers, norms, lambda *_: lambda x, _: x.clamp(-limit, limit))


def _zero(x: Tensor, _point: Point) -> Tensor:
    return x.new_zeros(())


def only(dims: Iterable[int], width: int, change: Change = _zero) -> Change:
    chosen = torch.zeros(width, dtype=torch.bool)
    chosen[list(dims)] = True
    return lambda x, point: torch.where(chosen.to(x.device), change(x, point), x)


def removal(anatomy: Anatomy, dims: Iterable[int], points: Sequence[Point], change: Change = _zero) -> list[Edit]:
    """The condition in which these dimensions are changed at these points."""
    return [Edit(tuple(points), only(dims, anatomy.d_model, change), "all")]


def removal_points(anatomy: Anatomy, layers: Indices | None = None, norms: Sites | None = None) -> tuple[Point, ...]:
    anatomy.require_unfolded("Work on outlier dimensions")
    present = anatomy.norm_sites()
    if norms is None:
        pre_norm = ("ln1", "ln2", "ln_final") if layers is None else ("ln1", "ln2")
        norms = ["ln2"] if anatomy.post_norm else [site for site in pre_norm if site in present]
    for site in as_sites(norms, NORM_SITES):
        check_choice("norms", site, present)
    return anatomy.points(as_sites(norms, NORM_SITES), layers)


def change_for(method: str, samples: Samples, points: Sequence[Point]) -> Change:
    """Zeroing, the mean on these samples, or clipping to the range that the median dimension has on them."""
    check_choice("method", method, METHODS)
    if method == "zero":
        return _zero

    def work(batch: SampleBatch) -> Tally:
        unmasked = batch.inputs if batch.tokens is None else replace(batch.inputs, main=batch.tokens)
        states = read_states(samples, replace(batch, inputs=unmasked), points)
        real = {point: x[real_positions(batch, x)] for point, x in states.items()}
        sums = {point: x.double().sum(0) for point, x in real.items()} | {"count": torch.tensor(len(real[points[0]]))}
        return Tally(sums, {point: x.abs().amax(0) for point, x in real.items()})

    with suspended(samples.anatomy):
        total = samples.total(work, "Norm outputs")
    if method == "mean":
        return lambda x, point: (total.sums[point] / total.sums["count"]).to(x)
    limits = {point: float(largest.median()) for point, largest in total.maxima.items()}
    return lambda x, point: x.clamp(-limits[point], limits[point])


def checked_dims(anatomy: Anatomy, dims: Indices) -> list[int]:
    chosen = list(as_indices("dims", dims))
    if not chosen:
        raise InputError("dims= is empty. If find_outliers found none, there is nothing to analyse.")
    check_below("dims", chosen, anatomy.d_model)
    return chosen


def random_dims(anatomy: Anatomy, avoid: Iterable[int], count: int, rng: random.Random) -> list[int]:
    rest = sorted(set(range(anatomy.d_model)) - set(avoid))
    return rng.sample(rest, min(count, len(rest)))


def groups_of(dims: list[int]) -> dict[str, list[int]]:
    """Each dimension alone, then all together."""
    return {str(dim): [dim] for dim in dims} | ({"together": dims} if len(dims) > 1 else {})
