"""Where work runs: the device, and the processes of an `accelerate launch`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from mechfourier.core.errors import InputError
from mechfourier.core.options import current_options
from mechfourier.models.anatomy import Anatomy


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


def require_same_inputs(anatomy: Anatomy, rows: Iterable[Sequence[int]]) -> None:
    """Processes that share the work name inputs by their row, so each must hold all of them, in one order."""
    if is_shared() and len(set(from_every_process(anatomy, hash(tuple(map(tuple, rows)))))) > 1:
        raise InputError(
            "The processes of this launch were given different data, so their results cannot be merged. "
            "Give each all of it, or let each work alone with mf.options(distribute=False)."
        )


def check_device(device: str | torch.device | None) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={device!r} cannot be used here: {str(error).splitlines()[0]}") from error


def default_device() -> torch.device:
    if is_launched():
        return processes().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
