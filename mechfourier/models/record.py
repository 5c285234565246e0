"""What mechfourier has going on in one model, and which thread may add to it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mechfourier.core.edit import Change, Condition, Edit, edits_in
from mechfourier.core.errors import InputError
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling, find_spelling, spell_ids
from mechfourier.models.backends import Backend
from mechfourier.models.backends.torch_internals import added_hook_ids, in_eval_mode, without_added_hooks
from mechfourier.models.interrupts import interruptibly, orderly_interrupts
from mechfourier.models.layout import Layout, Pass


@dataclass
class Record:
    """One model's state.

    Attributes:
        changes: What is attached, in order.
        hook_ids: The hooks that are ours.
        running: The pass that we are running.
        seen: The layout of the latest pass that the user started.
        open_blocks: How many `patched` blocks are open.
        numbers: The number space that the user gave the call that is running.
    """

    changes: list[Change] = field(default_factory=list)
    hook_ids: set[int] = field(default_factory=set)
    running: Pass | None = None
    seen: Layout | None = None
    open_blocks: int = 0
    numbers: Spelling | None = None
    lock: "threading.RLock" = field(default_factory=threading.RLock)


_RECORDS: WeakKeyDictionary[nn.Module, Record] = WeakKeyDictionary()


def record_of(model: nn.Module) -> Record:
    return _RECORDS.get(model) or _RECORDS.setdefault(model, Record())


@contextmanager
def setting(record: Record, **values: Any) -> Iterator[None]:
    saved = {name: getattr(record, name) for name in values}
    try:
        vars(record).update(values)
        yield
    finally:
        vars(record).update(saved)


@contextmanager
def claimed(backend: Backend) -> Iterator[Record]:
    """Have the model to this thread alone. Hooks belong to the model, so two threads would run under each other's.

    Another thread's run is waited for. Its open `patched` block is not, since that thread may be waiting for this one.
    """
    record = record_of(backend.model)
    with orderly_interrupts():
        while not record.lock.acquire(timeout=0.05):
            interruptibly(_keep_waiting, backend, record)
        try:
            yield record
        finally:
            record.lock.release()


def _keep_waiting(backend: Backend, record: Record) -> None:
    if record.open_blocks:
        raise InputError(
            f"Another thread is inside mf.patched on {backend.name}, and its interventions would reach this call. "
            "Give each thread a model of its own, or compare the conditions with mf.sweep."
        )


@contextmanager
def evaluating(backend: Backend) -> Iterator[None]:
    """No dropout and no graph, with each module's own mode put back afterwards."""
    with claimed(backend), torch.no_grad(), in_eval_mode(backend.modules):
        yield


@contextmanager
def suspended(backend: Backend) -> Iterator[None]:
    """Run the bare model: no change of ours and no hook of the user's acts."""
    with ExitStack() as stack:
        record = stack.enter_context(claimed(backend))
        stack.enter_context(setting(record, changes=[], running=None))
        stack.enter_context(without_added_hooks(backend.modules))
        yield


@contextmanager
def without_rewirings(backend: Backend) -> Iterator[None]:
    """Run the model's own layers, with every edit and hook still acting."""
    with claimed(backend) as record, setting(record, changes=edits_in(record.changes)):
        yield


def active_changes(backend: Backend) -> list[Change]:
    with claimed(backend) as record:
        return list(record.changes)


def active_edits(backend: Backend) -> list[Edit]:
    return edits_in(active_changes(backend))


def edits_under(backend: Backend, conditions: Iterable[Condition]) -> list[Edit]:
    """Every edit that acts in a run of these conditions."""
    return edits_in(chain(active_changes(backend), *conditions))


def has_foreign_hooks(backend: Backend) -> bool:
    with claimed(backend) as record:
        return not added_hook_ids(backend.modules) <= record.hook_ids


def model_facts(backend: Backend) -> dict[str, Any]:
    """For a result's provenance: the model, and what was acting on it."""
    active = [change.label for change in active_changes(backend)]
    if has_foreign_hooks(backend):
        active.append("other hooks")
    return {"model": backend.name, "dtype": backend.dtype, "prepend_bos": backend.prepends_bos, "active": active}


def circle_for(backend: Backend, problems: object, numbers: Numbers) -> Numbers:
    """The number space to ask for: a model without a tokenizer may have a logit for "=", which is no residue."""
    if numbers is not None or backend.has_tokenizer or not isinstance(problems, Problems) or settled(backend).given:
        return numbers
    sign, ids = problems._first_sign(), {token for row in problems.tokens or () for token in row}
    if sign is None and ids == set(problems.answers) == set(range(len(ids))):  # Every id is a residue.
        sign = len(ids)
    return sign if sign is not None and sign < backend.n_logits else None


@contextmanager
def writing_numbers(backend: Backend, spelling: Spelling | None) -> Iterator[None]:
    """Give this number space to whatever is bound meanwhile and names none of its own."""
    with claimed(backend) as record, setting(record, numbers=spelling):
        yield


def settled(backend: Backend, numbers: Numbers = None, others: tuple[Edit, ...] = ()) -> Spelling:
    """A call's one number space: the one asked for, else that of the active filters and `others`, else the default.

    Every step of the call is then handed this one object.
    """
    if numbers is None:
        with claimed(backend) as record:
            numbers = record.numbers
    if numbers is None:
        built_for = [edit.numbers for edit in (*active_edits(backend), *others) if edit.numbers is not None]
        numbers = next((spelling for spelling in built_for if spelling.given), None)
        for spelling in built_for:
            if numbers is not None and not spelling.writes_like(numbers):
                raise InputError(
                    f"These interventions spell numbers differently ({str(numbers)[:60]} and {str(spelling)[:60]}), "
                    "so it is unclear which to score in. Give them the same numbers=, or pass numbers= here."
                )
    return find_spelling(backend.tokenizer, numbers) if backend.has_tokenizer else spell_ids(backend.n_logits, numbers)
