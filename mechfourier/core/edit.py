"""An intervention once it is bound to one model: where it acts, and what it does there."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from reprlib import repr as brief
from typing import Any, NamedTuple

from jaxtyping import Int
from torch import Tensor

from mechfourier.core.errors import InputError

STREAM_SITES = ("attn", "mlp", "resid")
UNIT_SITES = ("head", "neuron")
NORM_SITES = ("ln1", "ln2", "ln_final", "embed_ln")
SITES = (*STREAM_SITES, "embed", *UNIT_SITES, *NORM_SITES)
OUTSIDE_BLOCKS = ("embed", "embed_ln", "ln_final")
MAX_INDICES = 1_000_000

Indices = int | Iterable[int]
Sites = str | Iterable[str]
Positions = str | tuple[int | str, ...]
"""Either "all", or one or several of "last", "a", "b" and indices among a row's real tokens."""


class Point(NamedTuple):
    """A site in one layer. The sites outside the blocks have no layer."""

    site: str
    layer: int | None = None


class Owners(NamedTuple):
    """For each vector that an edit is given: its example, and which of the edit's positions it stands at.

    Under "all" a slot is the token's index. Tokens that follow a prompt's last have the slots after the listed ones.
    """

    examples: Int[Tensor, " vector"]
    slots: Int[Tensor, " vector"]


@dataclass(frozen=True, eq=False)
class Edit:
    """`function(vectors, point)` maps vectors at one of `points` to new ones, each by itself and out of place.

    Attributes:
        numbers: The number space that the edit was built for, so that scores use the same spelling.
        examples: Set if the edit treats each of this many examples differently. `function` then gets their `Owners`
            as a third argument.
        lengths: How many tokens each of those examples must have, where that matters.
        foreign: A user wrote the function, so the shortcuts are checked on it in every run.
    """

    points: tuple[Point, ...]
    function: Callable[..., Tensor]
    positions: Positions
    label: str = ""
    numbers: Any = None
    examples: int | None = None
    lengths: tuple[int, ...] | None = None
    foreign: bool = False

    @property
    def everywhere(self) -> bool:
        """Whether it does the same to every token, whichever prompt that is in."""
        return self.positions == "all" and self.examples is None


@dataclass(frozen=True, eq=False)
class Rewiring:
    """A change to the model's own layers, such as rounding their weights, for as long as `applied()` is open.

    It must treat each token by itself, and do nothing while it is off the model's record, which is how `suspended`
    reaches it. It acts on a whole pass, so no other condition is stacked beside it.

    Attributes:
        first_layer: No block before this one is changed.
    """

    applied: Callable[[], AbstractContextManager[Any]]
    label: str
    first_layer: int = 0


Change = Edit | Rewiring
Condition = Sequence[Change]
"""Changes that apply together, in order. The empty condition is the model as it stands."""


def edits_in(condition: Iterable[Change]) -> list[Edit]:
    return [change for change in condition if isinstance(change, Edit)]


def listed_positions(positions: Positions) -> tuple[int | str, ...]:
    return (positions,) if isinstance(positions, str) else positions


def as_list(name: str, given: Any) -> list[Any]:
    """One value or several, as a list. Endless or enormous ones are refused before they are read."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    listed = list(islice(values, MAX_INDICES + 1))
    if len(listed) > MAX_INDICES:
        raise InputError(f"{name}= holds too many values; the limit is {MAX_INDICES:,}.")
    return listed


def as_indices(name: str, given: Any, *, negative: bool = False) -> tuple[int, ...]:
    """One whole number or several, as a tuple without repeats."""
    values = as_list(name, given)
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__") or (value < 0 and not negative):
            counting = "" if negative else ", counting from 0"
            raise InputError(f"{name}= holds {brief(value)}, but takes whole numbers{counting}.")
    return tuple(dict.fromkeys(int(value) for value in values))


def as_positions(given: Any) -> Positions:
    """A named position stays a string; anything else becomes a tuple without repeats."""
    values = as_list("positions", given)
    if not values:
        raise InputError("positions= is empty. Give 'last', 'all', 'a', 'b', or some indices.")
    names = ("last", "a", "b", "all") if len(values) == 1 else ("last", "a", "b")
    for value in values:
        if isinstance(value, str) and value not in names:
            known = ", ".join(map(repr, names))
            raise InputError(f"positions= holds {brief(value)}, which is not known. Give {known}, or indices.")
    positions = [v if isinstance(v, str) else as_indices("positions", v, negative=True)[0] for v in values]
    if len(positions) == 1 and isinstance(positions[0], str):
        return positions[0]
    return tuple(dict.fromkeys(positions))


def as_sites(given: Sites, allowed: Sequence[str] = STREAM_SITES, name: str = "sites") -> tuple[str, ...]:
    sites = as_list(name, given)
    for site in sites or [()]:
        if not isinstance(site, str) or site not in allowed:
            raise InputError(f"{name}={brief(site)} is not known. Choose from {', '.join(map(repr, allowed))}.")
    return tuple(dict.fromkeys(sites))


def check_below(name: str, indices: Iterable[int], size: int) -> None:
    for index in indices:
        if index >= size:
            raise InputError(f"{name}= holds {index}, but this model's {name} run from 0 to {size - 1}.")
