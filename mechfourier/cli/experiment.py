"""The command that lists the papers' experiments, and runs one."""

import json
from pathlib import Path
from typing import Annotated

import typer

import mechfourier as mf
from mechfourier.cli.shared import Common, DeviceMap, Dims, check_exists, delivering, destination, dimensions
from mechfourier.core.errors import check_choice
from mechfourier.experiments import EXPERIMENTS, Setup


def experiment(
    common: Common,
    name: Annotated[str | None, typer.Argument(help="The experiment to run. Without it, they are listed.")] = None,
    data: Annotated[Path | None, typer.Option(help="The data that the list asks for.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or folder, in place of the experiment's.")] = None,
    dims: Dims = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1000, help="How many runs, with seeds from --seed up.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder. If it trains, the same command resumes it.")] = None,
    device_map: DeviceMap = None,
) -> None:
    """List the papers' experiments, or run one at a laptop's size into a report."""
    if name is None:
        if any((data, model, dims, seeds, out, device_map, common.device, common.seed, common.force)):
            raise mf.InputError(f"Say which experiment these options are for: {', '.join(EXPERIMENTS)}.")
        _list(common.as_json)
        return
    check_choice("experiment", name, EXPERIMENTS)
    chosen, chosen_dims = EXPERIMENTS[name], dimensions(dims)
    if chosen.data and data is None:
        raise mf.InputError(f"The experiment {name} needs --data: {chosen.data}.")
    unused = {
        "--data": data and not chosen.data,
        "--model": model and not chosen.model,
        "--dims": dims and not chosen.takes_dims,
        "--seeds": seeds and not chosen.seeds,
        "--device-map": device_map and chosen.seeds,
    }
    for flag, is_unused in unused.items():
        if is_unused:
            raise mf.InputError(f"{flag} would have no effect on the experiment {name}. Leave it out.")
    check_exists(data)
    where = common.placement(device_map)

    if chosen.seeds:
        from mechfourier.training.runs import Run

        folder = Run(out or Path("runs", name), {"experiment": name}, **common.job).folder
        target = folder / "results"
    else:
        folder = target = destination(out, name, common.force)
    run_seeds = common.seeds(seeds or chosen.seeds)
    setup = Setup(folder, model or chosen.model, data or Path(), chosen_dims, run_seeds, common.force, **where)
    with delivering(target, common.as_json) as output:
        output.add_each(chosen.question, chosen.run(setup))


def _list(as_json: bool) -> None:
    shown = ("question", "minutes", "model", "data")
    if as_json:
        print(json.dumps({name: {key: getattr(each, key) for key in shown} for name, each in EXPERIMENTS.items()}))
        return
    width = max(map(len, EXPERIMENTS))
    for name, each in EXPERIMENTS.items():
        needs = f" Give --data {each.data}." if each.data else ""
        print(f"{name:{width}}  {each.question}")
        print(f"{'':{width}}  About {each.minutes} minutes of one core.{needs}")
    print("\nRun one with: mechfourier experiment NAME")
