"""The command for models of modular arithmetic, which have no tokenizer."""

import random
from pathlib import Path
from typing import Annotated, Any

import typer

import mechfourier as mf
from mechfourier.cli.only import FourierOnly
from mechfourier.cli.shared import AsJson, Device, Force, Out, Seed, delivering, destination, listed

_PROBLEMS = 256


def modular(
    model: Annotated[str, typer.Argument(help="A grokking run, or weights beside a TransformerLens config.json.")],
    modulus: Annotated[int | None, typer.Option(help="By default the run's, or else the number of logits.")] = None,
    operation: Annotated[str | None, typer.Option(help="addition, subtraction or multiplication.")] = None,
    equals: Annotated[int | None, typer.Option(help="The id of '='. By default the modulus, if it is a token.")] = None,
    sign: Annotated[int | None, typer.Option(help="The id of a token between the operands.")] = None,
    only: FourierOnly = None,
    out: Out = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Measure a model of modular arithmetic on every pair, and run the Fourier analyses on a sample."""
    from mechfourier.data.run_record import read_record
    from mechfourier.models.backends import backend_of
    from mechfourier.suites.fourier import plan

    target = destination(out, "modular", force)
    plan(listed(only), convention="exact", numbers=None)
    loaded = mf.load(model, device=device)
    backend, recorded = backend_of(loaded), read_record(Path(model).expanduser()).get("settings", {})
    if modulus is None:
        if backend.vocab_size == backend.n_logits and backend.context > 2 and not backend.has_tokenizer:
            raise mf.InputError(f"The last of this model's {backend.n_logits} logits may be for '='. Give --modulus.")
        modulus = backend.n_logits
    arithmetic: dict[str, Any] = {"equals": equals, "sign": sign}
    arithmetic["operation"] = operation or recorded.get("operation", "addition")
    problems = mf.fourier.modular_problems(loaded, modulus, **arithmetic)
    rows = random.Random(seed).sample(range(len(problems)), min(len(problems), 2 * _PROBLEMS))
    test, validation = problems[rows[::2]], problems[rows[1::2]]
    with delivering(target, as_json, by_name=only is not None) as output:
        output.add(mf.Report({"modular": mf.fourier.modular_analysis(loaded, modulus, seed=seed, **arithmetic)}))
        output.add(
            mf.analyse_fourier(loaded, test, validation=validation, only=listed(only), numbers=modulus, seed=seed)
        )
