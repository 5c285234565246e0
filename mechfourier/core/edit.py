"""An intervention once it is bound to one model: where it acts, and what it does there."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from reprlib import repr as brief
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Bool, Int
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import fingerprint

STREAM_SITES = ("attn", "mlp", "resid")
UNIT_SITES = ("head", "neuron")
NORM_SITES = ("ln1", "ln2", "ln_final", "embed_ln")
SITES = (*STREAM_SITES, "embed", *UNIT_SITES, *NORM_SITES)
OUTSIDE_BLOCKS = ("embed", "embed_ln", "ln_final")
MAX_INDICES = 1_000_000

Indices = int | Iterable[int]
Sites = str | Iterable[str]
OPERANDS = ("a", "b")


@dataclass(frozen=True, repr=False)
class ByRow:
    """A position that each example has indices of its own for."""

    indices: tuple[tuple[int, ...], ...]

    def __repr__(self) -> str:
        return f"<each of {len(self.indices):,} rows' own #{fingerprint(self.indices)}>"


@dataclass(frozen=True, repr=False)
class EveryToken:
    """All the tokens of an operand, whose name alone stands for the last of them."""

    name: str

    def __repr__(self) -> str:
        return repr(self.name)


Position = int | str | ByRow | EveryToken
Positions = str | tuple[Position, ...]
"""Either "all", or one or several of "last", "a", "b", a span's name and indices among a row's real tokens."""


class Point(NamedTuple):
    """A site in one layer. The sites outside the blocks have no layer."""

    site: str
    layer: int | None = None


@dataclass(frozen=True, eq=False)
class Owners:
    """Whose each vector is that an edit is given.

    Attributes:
        rows: Its row of the batch.
        indices: Its place in that row.
        slots: Which token of which position it is: the position's number, plus the number of positions for each of
            its earlier tokens. The tokens of "last" go on after the prompt, and those of "all" are the whole row.
        in_prompt: False for a token that follows its prompt.
        paired: What the sources of patches gave for this batch.
    """

    examples: Int[Tensor, " vector"]
    rows: Int[Tensor, " vector"]
    indices: Int[Tensor, " vector"]
    slots: Int[Tensor, " vector"]
    in_prompt: Bool[Tensor, " vector"]
    paired: dict[Any, Any] = field(default_factory=dict)


@runtime_checkable
class Source(Protocol):
    """Other data, whose states an edit takes. It is run outside the passes that it is patched into."""

    def __len__(self) -> int: ...

    def pair(self, batch: Any, edits: Sequence["Edit"]) -> None:
        """Run beside a batch and just as that is run, for all of these edits that take from the same data."""

    def keep(self, edit: "Edit") -> None:
        """Run by itself, for the user's own calls of the model."""

    def aligned(self, layout: Any) -> Any:
        """The layout of such a call, with its prompts ending where this source's do."""


@dataclass(frozen=True, eq=False)
class Edit:
    """`function(vectors, point)` maps vectors at one of `points` to new ones, each by itself and out of place.

    Attributes:
        numbers: The number space that the edit was built for, so that scores use the same spelling.
        examples: Set if the edit treats each of this many examples differently. `function` then gets their `Owners`
            as a third argument.
        source: Where it takes its states from. `function` then gets the `Owners` too.
        foreign: A user wrote the function, so the shortcuts are checked on it in every run.
    """

    points: tuple[Point, ...]
    function: Callable[..., Tensor]
    positions: Positions
    label: str = ""
    numbers: Any = None
    examples: int | None = None
    source: Source | None = None
    foreign: bool = False

    @property
    def everywhere(self) -> bool:
        """Whether it does the same to every token, whichever prompt that is in."""
        return self.positions == "all" and not self.by_example

    @property
    def by_example(self) -> bool:
        return self.examples is not None or self.source is not None


IsActive = Callable[[], bool]


@dataclass(frozen=True, eq=False)
class Rewiring:
    """A change to the model's own layers, such as rounding their weights, for as long as `applied` is open.

    It must treat each token by itself. It acts on a whole pass, so no other condition is stacked beside it.

    Attributes:
        applied: Is given a function that says whether to act, which is how `suspended` reaches it.
        first_layer: No block before this one is changed.
    """

    applied: Callable[[IsActive], AbstractContextManager[Any]]
    label: str
    first_layer: int = 0


Change = Edit | Rewiring
Condition = Sequence[Change]
"""Changes that apply together, in order. The empty condition is the model as it stands."""


def edits_in(condition: Iterable[Change]) -> list[Edit]:
    return [change for change in condition if isinstance(change, Edit)]


def listed_positions(positions: Positions) -> tuple[Position, ...]:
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
    is_row = [isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0 for value in values]
    if all(is_row):
        return (ByRow(tuple(as_indices("positions", row, negative=True) for row in values)),)
    if any(is_row):
        raise InputError(f"positions={brief(given)} is nested in part. Give one list, or a list for each row.")
    if len(values) > 1 and "all" in values:
        raise InputError("positions= holds 'all' beside others. Give it alone, or 'last', 'a', 'b' and indices.")
    positions = [
        v if isinstance(v, str | ByRow | EveryToken) else as_indices("positions", v, negative=True)[0] for v in values
    ]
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
