"""Where work runs: the device, and the processes of an `accelerate launch`."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from mechfourier.core.errors import InputError, MechFourierError
from mechfourier.core.options import current_options
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.hooks import record_of


def processes(device: str | None = None) -> PartialState:
    """The processes of an `accelerate launch`, or just this one."""
    return PartialState(cpu=device == "cpu" or not torch.accelerator.is_available())


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_shared() -> bool:
    """Whether an analysis splits its data between processes."""
    return is_launched() and current_options().distribute


def from_every_process(anatomy: Anatomy, mine: Any) -> list[Any]:
    """What each process that shares the work holds."""
    if not is_shared():
        return [mine]
    processes(anatomy.device.type)  # Connects them, if nothing has yet.
    return gather_object([mine])


def require_same_work(anatomy: Anatomy, describe: Callable[[], Any]) -> None:
    """Processes that share the work name inputs by their row, so each must hold all of them, in one order."""
    if not is_shared():
        return
    described = repr([describe(), [edit.label for edit in record_of(anatomy.model).edits]])
    if len(set(from_every_process(anatomy, hashlib.sha256(described.encode()).digest()))) > 1:
        raise InputError(
            "The processes of this launch were given different data or interventions, so their results cannot be "
            "merged. Give each the same, or let each work alone with mf.options(distribute=False)."
        )


def my_batches(anatomy: Anatomy, batches: list[list[int]]) -> list[list[int]]:
    """This process's part of the work."""
    if not is_shared():
        return batches
    # The first process's batches, since a hook on only some processes would make them batch differently.
    batches, state = from_every_process(anatomy, batches)[0], processes(anatomy.device.type)
    cuts = min(state.num_processes, -(-4 * state.num_processes // len(batches)))  # So that none stands idle for long.
    pieces = [piece.tolist() for rows in batches for piece in np.array_split(rows, cuts) if len(piece)]
    return pieces[state.process_index :: state.num_processes]


@contextmanager
def failing_together(anatomy: Anatomy) -> Iterator[None]:
    """Raise one process's error in all of them. The others would wait for it, or take its next message for this."""
    try:
        yield
    except Exception as error:
        from_every_process(anatomy, error if isinstance(error, MechFourierError) else RuntimeError(repr(error)))
        raise
    if failure := next(filter(None, from_every_process(anatomy, None)), None):
        raise failure


def check_device(device: str | torch.device | None) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={device!r} cannot be used here: {str(error).splitlines()[0]}") from error


def default_device() -> torch.device:
    if is_launched():
        return processes().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
