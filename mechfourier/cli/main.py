"""`mechfourier`."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Signature, signature
from typing import Any

import typer

from mechfourier.cli import analyses, demo, experiment, jobs
from mechfourier.core.errors import MechFourierError
from mechfourier.core.memory import OUT_OF_MEMORY, is_out_of_memory

app = typer.Typer(
    help="Fourier features and outlier dimensions in transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _with_flat_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a flat signature, so each parameter that is a dataclass gives way to its fields."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {name: own.annotation for name, own in parameters.items() if is_dataclass(own.annotation)}
    flat = [own for name, own in parameters.items() if name not in groups]
    flat += [own for group in groups.values() for own in signature(group).parameters.values()]

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    vars(run)["__signature__"] = Signature(flat)
    run.__annotations__ = {own.name: own.annotation for own in flat}
    return run


for command in (demo.demo, analyses.fourier, analyses.modular, analyses.outliers, analyses.report):
    app.command()(_with_flat_options(command))
for job in (jobs.train, jobs.finetune, jobs.pretrain, jobs.emergence, experiment.experiment):
    app.command()(_with_flat_options(job))


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Without a network, the hub would report every retry.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors get huge pages, if torch is not loaded yet.
    atexit.register(gc.freeze)  # Or Python would spend a second collecting the libraries' objects as it leaves.
    try:
        app(prog_name="mechfourier")
    except Exception as error:
        if not isinstance(error, MechFourierError) and not is_out_of_memory(error):
            raise
        print(f"Error: {error if isinstance(error, MechFourierError) else OUT_OF_MEMORY}", file=sys.stderr)
        sys.exit(2)
