"""Checks of the arguments that several analyses take."""

from typing import Any

from mechfourier.core.edit import Positions, as_indices, as_positions, listed_positions
from mechfourier.core.errors import InputError, check_count


def bounded(name: str, given: Any, most: int, *, least: int | None = None, largest: int = 10**15) -> tuple[int, ...]:
    """From one to `most` whole numbers. Without a `least`, they may be negative."""
    values = as_indices(name, given, negative=least is None)
    if not 1 <= len(values) <= most:
        raise InputError(f"{name}= holds {len(values):,} values, but takes from 1 to {most:,}.")
    for value in values:
        check_count(name, abs(value), least or 0, largest)
    return values


def one_position(name: str, given: Any) -> Positions:
    if (where := as_positions(given)) == "all" or len(listed_positions(where)) > 1:
        raise InputError(f"{name}= takes one position: 'last', 'a', 'b' or an index.")
    return where
