"""Where work runs: the device, and the processes of an `accelerate launch`."""

import os

import torch
from accelerate import PartialState

from mechfourier.core.errors import InputError


def processes(device: str | None = None) -> PartialState:
    """The processes of an `accelerate launch`, or just this one."""
    return PartialState(cpu=device == "cpu" or not torch.accelerator.is_available())


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def check_device(device: str | torch.device | None) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={device!r} cannot be used here: {str(error).splitlines()[0]}") from error


def default_device() -> torch.device:
    if is_launched():
        return processes().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
