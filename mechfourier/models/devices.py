"""Where work runs: the device, and the processes of an `accelerate launch`."""

import os

import psutil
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


def free_memory(device: torch.device) -> int:
    """How many more bytes a device can hold."""
    module = torch.get_device_module(device.type)
    if not (hasattr(module, "mem_get_info") and module.is_available()):  # It uses the host's memory.
        return int(psutil.virtual_memory().available)
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


def check_room(device: torch.device, values: int, what: str, remedy: str) -> None:
    """Refuse work that would hold more fp32 values than fit."""
    if (needed := values * torch.float32.itemsize) > (free := free_memory(device)):
        raise InputError(f"{what} would take about {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free. {remedy}")


def every_device() -> list[torch.device]:
    """Each accelerator, or else the CPU."""
    if (first := default_device()).type == "cpu":
        return [first]
    return [torch.device(first.type, index) for index in range(torch.accelerator.device_count())]


def default_device() -> torch.device:
    if is_launched():
        return processes().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
