"""The options that the commands share, and their checks."""

import json
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mechfourier.core.errors import InputError
from mechfourier.core.files import check_free

if TYPE_CHECKING:
    from mechfourier.cli.output import Output

Out = Annotated[Path | None, typer.Option(help="A folder for the report, tables and results, or a .html file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, mps... By default a GPU if there is one.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier run in --out.")]
Dims = Annotated[str | None, typer.Option(help="Dimensions, such as 308,381. By default, the outliers found.")]
Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16. By default float32, if the device has room for it.")
]
DeviceMap = Annotated[
    str | None, typer.Option(help="Spread the model over devices: auto, balanced, sequential, or a map in JSON.")
]

_AS_JSON = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Common:
    """The options of every command that runs a model."""

    as_json: AsJson = False
    device: Device = None
    seed: Annotated[int, typer.Option(min=0, help="Fixes samples, masks, controls and initialisation.")] = 0
    force: Force = False

    @property
    def job(self) -> dict[str, Any]:
        """The arguments that every training job takes."""
        return {"device": self.device, "force": self.force}

    def seeds(self, count: int) -> range:
        return range(self.seed, self.seed + count)

    def placement(self, device_map: str | None) -> dict[str, Any]:
        """The arguments of `mf.load` that say where the model goes."""
        if self.device is not None and device_map is not None:
            raise InputError("Give --device or --device-map, not both.")
        return {"device": self.device, "device_map": device_map and _value(device_map)}


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def listed(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [part.strip() for part in text.split(",") if part.strip()]


def dimensions(text: str | None) -> list[int] | None:
    try:
        numbers = [int(part) for part in listed(text) or ()]
    except ValueError:
        numbers = []
    if text is not None and not numbers:
        raise InputError(f"--dims takes whole numbers separated by commas, not {text!r}.")
    return numbers or None


def _value(text: str) -> Any:
    try:
        return json.loads(_AS_JSON.get(text, text))
    except ValueError:
        return text


def parse_settings(pairs: list[str] | None, **given: Any) -> dict[str, Any]:
    """The `name=value` pairs, with those of the `given` options that are not None."""
    settings = {name: value for name, value in given.items() if value is not None}
    stated = dict(settings)
    if stated.get("seed") == 0:  # The default of --seed, which a pair may change.
        del stated["seed"]
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set takes name=value, not {pair!r}.")
        name, value = name.replace("-", "_"), _value(text)
        if stated.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {stated[name]!r} and as {value!r}. Leave one out.")
        settings[name] = value
    return settings


def check_exists(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if not path.expanduser().exists():
            raise InputError(f"There is no file or folder at {path}.")


def destination(out: Path | None, command: str, force: bool) -> Path:
    """Where results will go, checked before any work. Without --out, the first free folder under `out`."""
    if out is None:
        names = (command if number == 1 else f"{command}-{number}" for number in count(1))
        out = next(Path("out", name) for name in names if not Path("out", name).exists())
    out = out.expanduser()
    is_page = out.suffix.lower() == ".html"
    is_wrong_kind = out.is_dir() if is_page else out.is_file()
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    folder = nearest.parent if is_page and out.exists() else nearest
    if is_wrong_kind or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write results to {out}. Give a folder, or a .html file, in a place that is writable.")
    return check_free(out, force=force or not is_main_process())  # The first process may have begun to write.


def delivering(out: Path, as_json: bool, *, by_name: bool = False) -> AbstractContextManager["Output"]:
    """Yield the place for a command's results. A suite that runs inside the block adds its own as they end."""
    from mechfourier.cli.output import opened

    return opened(out, as_json, is_silent=not is_main_process(), by_name=by_name)
