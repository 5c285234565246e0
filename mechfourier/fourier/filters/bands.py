"""The filters by name: the two bands, one period, any periods, and steering."""

import math
from dataclasses import dataclass
from numbers import Real
from reprlib import repr as brief
from typing import Any, Unpack

from mechfourier.core.edit import Indices, as_indices, as_list
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.fingerprint import abridged
from mechfourier.fourier.filters.filter import Filter, FilterOptions, Holder, Steering
from mechfourier.fourier.space import CUTOFF_PERIOD, NumberLine, Periods


def low_pass(*, cutoff_period: float = CUTOFF_PERIOD, **options: Unpack[FilterOptions]) -> Filter:
    """Remove the high frequencies: every component whose period is `cutoff_period` or less.

    Args:
        cutoff_period: The longest period that is removed.
        **options: `sites`, `layers`, `positions`, `convention`, `numbers` and `keep_mean`, as `Filter` describes them.
    """
    _check_number("cutoff_period", cutoff_period)
    choose = _Band("high", cutoff_period)
    return Filter(choose.label("low-pass"), choose, **options)


def high_pass(*, cutoff_period: float = CUTOFF_PERIOD, **options: Unpack[FilterOptions]) -> Filter:
    """Remove the low frequencies: every component whose period is above `cutoff_period`.

    Args:
        cutoff_period: The longest period that is kept.
        **options: `sites`, `layers`, `positions`, `convention`, `numbers` and `keep_mean`, as `Filter` describes them.
    """
    _check_number("cutoff_period", cutoff_period)
    choose = _Band("low", cutoff_period)
    return Filter(choose.label("high-pass"), choose, **options)


def single_pass(
    period: float | None = None, *, component: int | None = None, **options: Unpack[FilterOptions]
) -> Filter:
    """Remove every wave but one.

    Args:
        period: The period to keep. It must fall on a bin.
        component: The wave to keep by its index instead, which for a modular model is its frequency.
        **options: `sites`, `layers`, `positions`, `convention`, `numbers` and `keep_mean`, as `Filter` describes them.
    """
    if component is None:
        _check_number("period", period)
    elif period is None:
        check_count("component", component)
    else:
        raise InputError("single_pass keeps one wave. Give its period or its component, not both.")
    label = f"single-pass {period}" if component is None else f"single-pass component {component}"
    return Filter(label, _AllBut(period, component), **options)


def remove_periods(
    periods: Periods | None = None,
    *,
    components: Indices | None = None,
    hold: Periods | None = None,
    hold_components: Indices | None = None,
    **options: Unpack[FilterOptions],
) -> Filter:
    """Remove any set of waves, given by period, by index or both, and spare all the others.

    The readout's rows are not orthogonal, so the nearest vector without one wave has other waves changed too. This
    takes a somewhat longer step that leaves them nearly as they were. `Filter.leakage` says what is left of that.

    Args:
        periods: The periods to remove. One between two bins, such as 100 among 520 numbers, is removed as it is.
        components: Waves to remove by index, which for a modular model is their frequency.
        hold: Keep just these periods exactly as they are, and let the rest change. With `[]` the filter is the plain
            projection. A period within half a bin of a removed wave is that same peak, and is not held.
        hold_components: Waves to hold, by index.
        **options: `sites`, `layers`, `positions`, `convention`, `numbers` and `keep_mean`, as `Filter` describes them.
    """
    choose, (held, holding) = _Listed.of(periods, components), _holder(hold, hold_components)
    label = f"remove {choose.label()}{holding}"
    return Filter(label, choose, hold=held, **options)


def steer(
    shift: float,
    periods: Periods | None = None,
    *,
    components: Indices | None = None,
    hold: Periods | None = None,
    hold_components: Indices | None = None,
    **options: Unpack[FilterOptions],
) -> Steering:
    """Turn the chosen waves and spare all the others, so that the answer should move by `shift`.

    Args:
        shift: How far to move the answer. It may be negative.
        periods: The periods to turn, on the bins or between them. Give these, `components` or both.
        components: Waves to turn by index, which for a modular model is their frequency.
        hold: Keep just these periods exactly as they are, as in `remove_periods`. With `[]` the change is the smallest.
        hold_components: Waves to hold, by index.
        **options: `sites`, `layers`, `positions`, `convention`, `numbers` and `keep_mean`, as `Filter` describes them.
            The site is by default "resid", which is turned in one layer: by default the last.
    """
    _check_number("shift", shift)
    choose, (held, holding) = _Listed.of(periods, components), _holder(hold, hold_components)
    label = f"steer {choose.label()} by {shift:+}{holding}"
    return Steering(shift, label, choose, hold=held, **options)


def _holder(periods: Periods | None, components: Indices | None) -> tuple[Holder, str]:
    """What a filter holds, and the end of its label."""
    if periods is None and components is None:
        return _all_others, ""
    listed = _Listed.read("hold", periods, "hold_components", components)
    return (listed, f", holding {listed.label()}") if listed.label() else (_nothing, ", holding nothing")


def _all_others(_space: NumberLine) -> None:
    return None


def _nothing(_space: NumberLine) -> list[float]:
    return []


@dataclass(frozen=True)
class _Band:
    which: str
    cutoff_period: float

    def __call__(self, space: NumberLine) -> list[int]:
        return space.band(self.which, self.cutoff_period)

    def label(self, name: str) -> str:
        return name if self.cutoff_period == CUTOFF_PERIOD else f"{name}, cutoff_period={self.cutoff_period}"


@dataclass(frozen=True)
class _AllBut:
    period: float | None
    component: int | None

    def __call__(self, space: NumberLine) -> list[int]:
        return space.choose(components=sorted(set(space.components) - set(space.choose(self.period, self.component))))


@dataclass(frozen=True)
class _Listed:
    periods: tuple[float, ...]
    components: tuple[int, ...]

    @classmethod
    def of(cls, periods: Periods | None, components: Indices | None) -> "_Listed":
        if periods is None and components is None:
            raise InputError("No component is chosen. Give periods, such as [2, 5], or components=.")
        return cls.read("periods", periods, "components", components)

    @classmethod
    def read(cls, by_period: str, periods: Periods | None, by_index: str, components: Indices | None) -> "_Listed":
        """From two arguments, each after the name that a message should give it."""
        listed = () if periods is None else tuple(as_list(by_period, periods))
        for period in listed:
            _check_number(by_period, period)
        return cls(listed, () if components is None else as_indices(by_index, components))

    def __call__(self, space: NumberLine) -> list[float]:
        return space.frequencies(self.periods, self.components)

    def label(self) -> str:
        return " and ".join(f"{name} {abridged(values)}" for name, values in vars(self).items() if values)


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name}={brief(value)} must be a number.")
