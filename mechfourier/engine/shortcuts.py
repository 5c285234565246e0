"""When a shortcut is exact. `plan_for` is the only place that decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mechfourier.core.edit import Condition, Edit, Position, Positions, Rewiring, edits_in, listed_positions
from mechfourier.core.options import current_options
from mechfourier.engine.reuse import is_reusing
from mechfourier.models.backends import Backend
from mechfourier.models.backends.prefixes import Prefixes
from mechfourier.models.record import edits_under, has_foreign_hooks

_FEWEST_SHARING = 3  # With fewer prompts, checking the shortcut would cost more than it saves.


@dataclass(frozen=True)
class Plan:
    """The shortcuts that a run takes. The default is the plain path: whole inputs, padded and in their own order.

    Attributes:
        trims: Sort inputs by length, stop after the last layer that is read, and unembed only what is scored.
        prefixes: How the start that prompts share is computed once.
        stacks: Run several conditions in one pass, as copies of the batch.
        resumes: Start each condition at the first layer that it changes.
        several: More than one condition will run, now or later, so what they share is worth keeping.
        own_positions: Where a prompt is edited or read, and so needs tokens of its own from then on.
        copies: How many conditions will run, each of which pays for a batch's padding again.
    """

    trims: bool = False
    prefixes: type[Prefixes] | None = None
    stacks: bool = False
    resumes: bool = False
    several: bool = False
    own_positions: frozenset[Position] = frozenset()
    copies: int = field(default=1, compare=False)

    def covers(self, condition: Condition) -> bool:
        """Whether every position that the condition singles out lies after the shared prefixes."""
        return _positions_in(edits_in(condition)) <= self.own_positions | {"last"}

    @staticmethod
    def changes_prefixes(condition: Condition) -> bool:
        """Whether the condition changes the prefixes' keys and values, so that it cannot use the kept ones."""
        return any(isinstance(change, Rewiring) or change.everywhere for change in condition)


PLAIN = Plan()


def plan_for(
    backend: Backend, conditions: Sequence[Condition], positions: Positions, prompt_lengths: Sequence[int] = ()
) -> Plan:
    """The shortcuts that are exact for these conditions, read at these positions.

    Edits act on each vector by itself, so vectors may be reordered and repeated at will. A prefix may be shared up to
    the first position at which an edit or a reading tells one prompt from another. Only prompts have prefixes.
    """
    if not current_options().fast or has_foreign_hooks(backend):
        return Plan()
    own_positions = _positions_in(edits_under(backend, conditions)) | frozenset(listed_positions(positions))
    prefixes = None
    if len(prompt_lengths) >= _FEWEST_SHARING and min(prompt_lengths) > 1 and not own_positions & {"all", 0}:
        prefixes = backend.prefixes(max(prompt_lengths))
    several = len(conditions) > 1
    return Plan(
        trims=True,
        prefixes=prefixes,
        stacks=several,
        resumes=several and backend.resumes,
        several=several or is_reusing(),
        own_positions=own_positions,
        copies=len(conditions),
    )


def _positions_in(edits: Sequence[Edit]) -> frozenset[Position]:
    return frozenset(place for edit in edits if not edit.everywhere for place in listed_positions(edit.positions))


def token_budget(backend: Backend) -> int:
    return current_options().batch_tokens or (1024 if backend.device.type == "cpu" else 8192)


def padded_batches(backend: Backend, lengths: Sequence[int], *, reorder: bool, copies: int = 1) -> list[list[int]]:
    """Batches whose padded size fits the token budget. Reordering by length leaves less padding.

    A reordered batch also ends once its padding costs more than another pass would. Many stacked `copies` fill a pass
    even from a small batch, so it ends too once their padding would fill half of one.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__) if reorder else range(len(lengths))
    budget, most = token_budget(backend), current_options().batch_size
    # On a CPU a pass costs as much as 64 tokens in reading the weights, and more in Python the narrower the model is.
    cost_of_a_pass = 64 + 2**23 // backend.d_model**2 if backend.device.type == "cpu" else budget
    batches: list[list[int]] = []
    width = real = 0
    for row in order:
        width, real = max(width, lengths[row]), real + lengths[row]
        size = width * (len(batches[-1]) + 1) if batches else 0
        padding = size - real if reorder else 0
        is_wasteful = padding > cost_of_a_pass or (copies > 1 and 2 * copies * padding > budget)
        if not batches or len(batches[-1]) == most or size > budget or is_wasteful:
            batches.append([])
            width = real = lengths[row]
        batches[-1].append(row)
    return batches
