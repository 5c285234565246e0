"""The options that every command takes, and how results leave the program."""

import json
import os
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from mechfourier.core.errors import InputError
from mechfourier.core.files import check_free, write_json

Out = Annotated[Path | None, typer.Option(help="A folder for the report, tables and results, or a .html file.")]
RunFolder = Annotated[Path, typer.Option(help="The run's folder. The same command resumes it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, mps... By default a GPU if there is one.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes samples, masks, controls and initialisation.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier run in --out.")]
Dims = Annotated[str | None, typer.Option(help="Dimensions, such as 308,381. By default, the outliers found.")]
Only = Annotated[str | None, typer.Option(help="Run just these analyses, separated by commas.")]
Dtype = Annotated[str | None, typer.Option(help="float32 (the default), bfloat16 or float16.")]
Settings = Annotated[list[str] | None, typer.Option("--set", help="Change any setting, such as learning_rate=1e-4.")]

_INDEX = "summary.json"
_ROWS_PRINTED = 30


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",") if part.strip()]


def whole_numbers(option: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in listed(text) or ()]
    except ValueError:
        raise InputError(f"{option} takes whole numbers separated by commas, not {text!r}.") from None


def parse_settings(pairs: list[str] | None, **given: Any) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value is not None}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set takes name=value, not {pair!r}.")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            value = text
        settings[name.replace("-", "_")] = value
    return settings


def destination(out: Path | None, command: str, force: bool) -> Path:
    """Where results will go, checked before any work. Without --out, the first free folder under `out`."""
    if out is None:
        names = (Path("out") / (command if n == 1 else f"{command}-{n}") for n in count(1))
        return next(path for path in names if not path.exists())
    parent = next(path for path in (*out.absolute().parents,) if path.exists())
    if (out.is_file() and out.suffix != ".html") or not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"Cannot write results to {out}. Give a folder, or a .html file, in a place that is writable.")
    return check_free(out, force=force)


def deliver(report: Any, out: Path, as_json: bool) -> None:
    """Write a report with its results and tables, and print it."""
    if not is_main_process():
        return
    results = {
        name: {
            "summary": result.summary(),
            "notes": result.notes,
            "table": json.loads(result.overview().to_json(orient="records", double_precision=15)),
            "provenance": result.provenance,
        }
        for name, result in report.items()
    }
    page = out if out.suffix == ".html" else out / "report.html"
    content = {"report": str(page), "results": results, "skipped": report.skipped}
    if page != out:
        for name, result in report.items():
            result.save(out / f"{name}.safetensors", force=True)
            result.to_csv(out / f"{name}.csv", force=True)
        _remove_stale(out, set(report))
        write_json(out / _INDEX, content)
    report.save(page, force=True)
    if as_json:
        print(json.dumps(content))
    else:
        _print(report, page)


def _remove_stale(out: Path, current: set[str]) -> None:
    """Delete what an earlier run wrote here and this one did not, and nothing else."""
    try:
        earlier = set(json.loads((out / _INDEX).read_text(encoding="utf-8"))["results"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    for path in out.iterdir():
        if path.stem in earlier - current and path.suffix in (".csv", ".safetensors"):
            path.unlink()


def _print(report: Any, page: Path) -> None:
    from rich.console import Console

    from mechfourier.core.result import readable

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for result in report.values():
        console.print(f"\n{result.title}", style="bold")
        console.print(result.summary())
        for note in result.notes:
            console.print(f"Note: {note}", style="yellow")
        table = readable(result.overview())
        narrow = table[[name for name in table if not str(name).endswith(("_low", "_high"))]]
        if len(narrow):
            console.print(
                narrow.to_string(index=False, max_rows=_ROWS_PRINTED, float_format="{:.4g}".format, na_rep="")
            )
    for name, why in report.skipped.items():
        console.print(f"Not run, {name}: {why}", style="dim")
    console.print(f"\nThe report is {page}")
