"""An intervention once it is bound to one model: where it acts, and what it does there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from mechfourier.core.errors import InputError

Positions = Literal["last", "all"] | tuple[int, ...]
Indices = int | Iterable[int]


class Point(NamedTuple):
    """A site in one layer. The sites outside the blocks have no layer."""

    site: str
    layer: int | None = None


@dataclass(frozen=True, eq=False)
class Edit:
    """`function` maps vectors at one of `points` to new ones, each by itself and out of place."""

    points: tuple[Point, ...]
    function: Callable[[Tensor, Point], Tensor]
    positions: Positions
    label: str = ""
    numbers: Any = None
    """The number space that the edit was built for, so that scores can use the same spelling."""


def as_indices(name: str, given: Any, *, negative: bool = False) -> tuple[int, ...]:
    """One whole number or several, as a tuple without repeats."""
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__") or (value < 0 and not negative):
            counting = "" if negative else ", counting from 0"
            raise InputError(f"{name}= holds {value!r}, but takes whole numbers{counting}.")
    return tuple(dict.fromkeys(int(value) for value in values))


def check_below(name: str, indices: Iterable[int], size: int) -> None:
    for index in indices:
        if index >= size:
            raise InputError(f"{name}= holds {index}, but this model's {name} run from 0 to {size - 1}.")
