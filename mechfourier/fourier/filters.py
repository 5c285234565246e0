"""Interventions in Fourier space: filters that remove components, and steering that turns them."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Point
from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.evaluation.answers import prepare
from mechfourier.fourier.projection import LowRankMap, null_projection, rotation, span
from mechfourier.fourier.space import CUTOFF_PERIOD, NumberSpace, Periods
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.hooks import suspended
from mechfourier.models.precision import widened
from mechfourier.models.prompts import PromptBatch, over_prompts
from mechfourier.patching import STREAM_SITES, Intervention, Sites

MODULES = ("attn", "mlp")


class Filter(Intervention):
    """Replaces each vector by the nearest one in which some components are zero. `low_pass` and its kin build these."""

    def __init__(
        self,
        label: str,
        choose: Callable[[NumberSpace], list[int]],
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
        self._place(label, sites, layers, positions, STREAM_SITES)
        if keep_mean is not None and self.positions != "last":
            raise InputError("keep_mean= averages the last position, so it needs positions='last'.")
        self._choose, self.convention, self.numbers, self._keep_mean = choose, convention, numbers, keep_mean

    def components(self, model: Any) -> list[int]:
        """The components that it acts on."""
        return self._choose(self._space(Anatomy(model)))

    def basis(self, model: Any) -> Float[Tensor, "d_model rank"]:
        """Orthonormal columns spanning the directions that it acts on, in at least fp32 on the model's device."""
        anatomy = Anatomy(model)
        space = self._space(anatomy)
        directions = span(constraint(space, self._choose(space)))
        return directions.to(anatomy.device, torch.promote_types(anatomy.dtype, torch.float32), copy=True)

    def _space(self, anatomy: Anatomy) -> NumberSpace:
        return NumberSpace(anatomy, self.numbers, self.convention)

    def _map(self, space: NumberSpace) -> LowRankMap:
        return null_projection(constraint(space, self._choose(space)))

    def _bind(self, anatomy: Anatomy) -> Edit:
        return self._edits(anatomy, [self._map(self._space(anatomy))])[0]

    def _edits(self, anatomy: Anatomy, maps: list[LowRankMap]) -> list[Edit]:
        """Each map, applied where and how this filter applies its own."""
        points = self._points(anatomy)
        means = None if self._keep_mean is None else mean_states(anatomy, self._keep_mean, points, self.numbers)
        return [self._edit(anatomy, applying(linear, means), self.numbers) for linear in maps]


class Steering(Filter):
    """Turns components' phases so that their waves move along the number line. `steer` builds these."""

    def __init__(self, shift: float, *arguments: Any) -> None:
        super().__init__(f"steer by {shift:+g}", *arguments)
        self.shift = shift

    def _points(self, anatomy: Anatomy) -> tuple[Point, ...]:
        return steering_points(anatomy, self.sites, self.layers)

    def _map(self, space: NumberSpace) -> LowRankMap:
        return turning(space, self._choose(space), self.shift)


def steering_points(anatomy: Anatomy, sites: tuple[str, ...], layers: Indices | None) -> tuple[Point, ...]:
    # The residual carries a turn onward, so turning it in every layer would move the answer once for each.
    return anatomy.points(sites, anatomy.n_layers - 1 if layers is None and "resid" in sites else layers)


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


def applying(linear: LowRankMap, means: dict[Point, Tensor] | None = None) -> Callable[[Tensor, Point], Tensor]:
    """An edit's function for a linear map, which acts on the deviation from `means` if they are given."""
    placed: dict[Any, LowRankMap] = {}

    def apply(x: Tensor, point: Point) -> Tensor:
        x = widened(x)
        if (x.device, x.dtype) not in placed:
            with torch.inference_mode(False):  # So that the same edit can be differentiated later.
                placed[x.device, x.dtype] = linear.to(x)
        if means is None:
            return placed[x.device, x.dtype](x)
        return means[point].to(x) + placed[x.device, x.dtype](x - means[point].to(x))

    return apply


def mean_states(
    anatomy: Anatomy, problems: Problems, points: tuple[Point, ...], numbers: Numbers
) -> dict[Point, Tensor]:
    """The bare model's mean activation at each point, at the last position."""

    def work(batch: PromptBatch) -> Tally:
        return Tally({point: x.sum(0) for point, x in batch.run(points=points, logits=False).states.items()})

    with suspended(anatomy):
        total = over_prompts(anatomy, prepare(anatomy, problems, numbers).rows, work, "Mean outputs")
    return {point: value / len(problems) for point, value in total.sums.items()}


def low_pass(
    *,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    cutoff_period: float = CUTOFF_PERIOD,
    convention: str = "exact",
    numbers: Numbers = None,
    keep_mean: Problems | None = None,
) -> Filter:
    """Remove the high frequencies: every component whose period is `cutoff_period` or less.

    Args:
        sites: One or several of "attn", "mlp" and "resid".
        layers: By default, all.
        positions: "last", "all", or indices among each row's real tokens.
        cutoff_period: Where the two bands meet.
        convention: As in `fourier_lens`.
        numbers: As in `fourier_lens`.
        keep_mean: Filter only the deviation from the intact model's mean output on these problems.
    """
    _check_number("cutoff_period", cutoff_period)
    choose = lambda space: space.band("high", cutoff_period)  # noqa: E731
    return Filter("low-pass", choose, sites, layers, positions, convention, numbers, keep_mean)


def high_pass(
    *,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    cutoff_period: float = CUTOFF_PERIOD,
    convention: str = "exact",
    numbers: Numbers = None,
    keep_mean: Problems | None = None,
) -> Filter:
    """Remove the low frequencies: every component whose period is above `cutoff_period`. Options as in `low_pass`."""
    _check_number("cutoff_period", cutoff_period)
    choose = lambda space: space.band("low", cutoff_period)  # noqa: E731
    return Filter("high-pass", choose, sites, layers, positions, convention, numbers, keep_mean)


def single_pass(
    period: float,
    *,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    convention: str = "exact",
    numbers: Numbers = None,
    keep_mean: Problems | None = None,
) -> Filter:
    """Remove every component but one. Options as in `low_pass`."""
    _check_number("period", period)

    def choose(space: NumberSpace) -> list[int]:
        return space.choose(components=sorted(set(space.components) - set(space.choose(period))))

    return Filter(f"single-pass {period:g}", choose, sites, layers, positions, convention, numbers, keep_mean)


def remove_periods(
    periods: Periods | None = None,
    *,
    components: Indices | None = None,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    convention: str = "exact",
    numbers: Numbers = None,
    keep_mean: Problems | None = None,
) -> Filter:
    """Remove any set of components, given by period, by index or both. Other options as in `low_pass`."""
    label, choose = _chooser(periods, components)
    return Filter(f"remove {label}", choose, sites, layers, positions, convention, numbers, keep_mean)


def steer(
    shift: float,
    periods: Periods | None = None,
    *,
    components: Indices | None = None,
    sites: Sites = "resid",
    layers: Indices | None = None,
    positions: str | Indices = "last",
    convention: str = "exact",
    numbers: Numbers = None,
    keep_mean: Problems | None = None,
) -> Steering:
    """Turn the chosen components, by the smallest change that does so, so that the answer should move by `shift`.

    It acts on the last layer's residual unless told otherwise. Other options as in `remove_periods`.
    """
    _check_number("shift", shift)
    return Steering(shift, _chooser(periods, components)[1], sites, layers, positions, convention, numbers, keep_mean)


def _chooser(periods: Any, components: Any) -> tuple[str, Callable[[NumberSpace], list[int]]]:
    if periods is None and components is None:
        raise InputError("No component is chosen. Give periods, such as [2, 5], or components=.")
    given = {"periods": periods, "components": components}
    given = {name: list(value) if isinstance(value, Iterable) else value for name, value in given.items()}
    label = " and ".join(f"{name} {value}" for name, value in given.items() if value is not None)
    return label, lambda space: space.choose(**given)


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name}={value!r} must be a number.")
