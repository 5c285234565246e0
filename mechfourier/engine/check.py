"""The one check of the shortcuts against the plain path."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import should_reduce_batch_size

from mechfourier.core.edit import Condition, Rewiring, edits_in
from mechfourier.core.errors import warn
from mechfourier.engine.batch import Batch
from mechfourier.engine.shortcuts import Plan
from mechfourier.engine.stacking import entry_of
from mechfourier.models.backends import Backend
from mechfourier.models.forward import NotFiniteError
from mechfourier.models.precision import agree
from mechfourier.models.record import active_changes

_PASSED: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()


def checked(
    backend: Backend, plan: Plan, conditions: Sequence[Condition], batches: Callable[[Plan], Sequence[Batch]]
) -> Plan:
    """The plan if it gives a few inputs the output that the plain path does, and otherwise a plan with no shortcuts.

    A model passes once for each kind of run. With a user's own function in play, every run is checked.
    """
    if not plan.needs_check:
        return plan
    trials, fast = _trials(backend, conditions), batches(plan)
    changes = [*active_changes(backend), *(change for condition in conditions for change in condition)]
    sites = frozenset((point.site, edit.everywhere) for edit in edits_in(changes) for point in edit.points)
    kind = (type(fast[0]), len(fast), plan, sites, backend.dtype, backend.device, backend.folded)
    is_ours = not any(isinstance(change, Rewiring) or change.foreign for change in changes)
    if is_ours and kind in _PASSED.setdefault(backend.model, set()):
        return plan
    try:
        holds = all(_same_output(backend, *pair, trials) for pair in zip(fast, batches(Plan()), strict=True))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        warn("There is too little memory to check the shortcuts, so every input is run whole, which is slower.")
        return Plan(trims=True)
    if not holds:
        warn("The shortcuts changed the output on the first inputs, so all are run plainly, which is slower.")
        return Plan()
    if is_ours:
        _PASSED[backend.model].add(kind)
    return plan


def _trials(backend: Backend, conditions: Sequence[Condition]) -> dict[str, Condition]:
    """The model as it stands, and of each sort of condition the one that enters first and the one that enters last."""
    sorts: dict[Any, list[Condition]] = {}
    for condition in filter(None, conditions):
        sort = frozenset((edit.everywhere, edit.foreign) for edit in edits_in(condition))
        sorts.setdefault(sort, []).append(condition)
    trials: dict[str, Condition] = {} if sorts and len(conditions) == 1 else {"intact": ()}
    for alike in sorts.values():
        alike.sort(key=lambda condition: entry_of(backend, condition, ()).layer)
        for condition in alike[:: max(1, len(alike) - 1)]:
            trials[f"trial {len(trials)}"] = condition
    return trials


def _same_output(backend: Backend, fast: Batch, plain: Batch, trials: dict[str, Condition]) -> bool:
    is_softmax = backend.head in ("causal", "masked")
    try:
        wanted = {name: plain.run(condition).logits for name, condition in trials.items()}
    except NotFiniteError:
        return True  # The run itself will fail too, and can name the condition.
    try:
        return all(
            agree(reading.logits, wanted[name], backend.dtype, up_to_constant=is_softmax)
            for name, reading in fast.run_each(trials)
        )
    except NotFiniteError:
        return False


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
