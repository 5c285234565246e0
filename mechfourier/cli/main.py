"""`mechfourier`."""

import os
import sys
import warnings

import typer

from mechfourier.cli import analyses, demo, experiment, jobs, modular
from mechfourier.core.errors import MechFourierError
from mechfourier.core.memory import OUT_OF_MEMORY, is_out_of_memory

app = typer.Typer(
    help="Fourier features and outlier dimensions in transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, analyses.fourier, modular.modular, analyses.outliers, analyses.report):
    app.command()(command)
for job in (jobs.train, jobs.finetune, jobs.pretrain, jobs.emergence, experiment.experiment):
    app.command()(job)


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Without a network, the hub would report every retry.
    try:
        app(prog_name="mechfourier")
    except Exception as error:
        if not isinstance(error, MechFourierError) and not is_out_of_memory(error):
            raise
        print(f"Error: {error if isinstance(error, MechFourierError) else OUT_OF_MEMORY}", file=sys.stderr)
        sys.exit(2)
