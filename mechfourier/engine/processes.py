"""Sharing an analysis between the processes of an `accelerate launch`."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from mechfourier.core.errors import InputError, MechFourierError
from mechfourier.core.options import current_options
from mechfourier.models.backends import Backend
from mechfourier.models.devices import is_launched, processes
from mechfourier.models.record import active_changes


def is_shared() -> bool:
    """Whether an analysis splits its data between processes."""
    return is_launched() and current_options().distribute


def from_every_process(backend: Backend, mine: Any) -> list[Any]:
    """What each process that shares the work holds."""
    if not is_shared():
        return [mine]
    processes(backend.device.type)  # Connects them, if nothing has yet.
    return gather_object([mine])


def require_same_work(backend: Backend, describe: Callable[[], Any]) -> None:
    """Processes that share the work name inputs by their row, so each must hold all of them, in one order."""
    if not is_shared():
        return
    described = repr([describe(), [change.label for change in active_changes(backend)]])
    if len(set(from_every_process(backend, hashlib.sha256(described.encode()).digest()))) > 1:
        raise InputError(
            "The processes of this launch were given different data or interventions, so their results cannot be "
            "merged. Give each the same, or let each work alone with mf.options(distribute=False)."
        )


def my_batches(backend: Backend, batches: list[list[int]]) -> list[list[int]]:
    """This process's part of the work."""
    if not is_shared():
        return batches
    # The first process's batches, since a hook on only some processes would make them batch differently.
    batches, state = from_every_process(backend, batches)[0], processes(backend.device.type)
    cuts = min(state.num_processes, -(-4 * state.num_processes // len(batches)))  # So that none stands idle for long.
    pieces = [piece.tolist() for rows in batches for piece in np.array_split(rows, cuts) if len(piece)]
    return pieces[state.process_index :: state.num_processes]


@contextmanager
def failing_together(backend: Backend) -> Iterator[None]:
    """Raise one process's error in all of them. The others would wait for it, or take its next message for this."""
    try:
        yield
    except Exception as error:
        from_every_process(backend, error if isinstance(error, MechFourierError) else RuntimeError(repr(error)))
        raise
    if failure := next(filter(None, from_every_process(backend, None)), None):
        raise failure
