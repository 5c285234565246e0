"""What every analysis returns."""

import math
import numbers
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core import kinds, storage, view
from mechfourier.core.errors import InputError, check_choice, import_extra
from mechfourier.core.files import PathLike, atomic, check_free
from mechfourier.core.glossary import glossary_of
from mechfourier.core.installed import installed
from mechfourier.core.reading import Glossary, ReadableTable, check_glossary, flat, readable

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    """A finished analysis. It holds no model and no graph, and shows itself in Jupyter.

    A subclass of your own saves, loads and joins a report as ours do. Give it a `title`, a `summary()` and, if it has
    one, a `figure()`. If it adds fields, decorate it with `@dataclass(frozen=True, kw_only=True, repr=False)`.

    Attributes:
        table: The numbers, one observation to a row.
        provenance: What produced them: model, size of the data, options, seed and versions.
        notes: Warnings to read before the numbers.
        title: The heading in a report. It belongs to the class.
        glossary: The class's own columns, each as `name: (kind, sentence)`. The kind says how values are shown:
            "share", "number", "change", "ratio", "count", "p_value", "verdict" or "label".
    """

    title: ClassVar[str] = "Result"
    glossary: ClassVar[Glossary] = {}

    table: pd.DataFrame
    provenance: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_glossary(vars(cls).get("glossary", {}))
        if cls.title == Result.title and not kinds.is_ours(cls):
            cls.title = cls.__name__
        kinds.register(cls)

    def summary(self) -> str:
        """The finding in a sentence or two."""
        return f"A table of {len(self.table):,} by {len(self.table.columns):,}."

    def figure(self) -> Figure:
        """The main figure."""
        raise NotImplementedError(f"{type(self).__name__} has no figure.")

    def figures(self) -> list[Figure]:
        """Every figure, the main one first."""
        if type(self).figure is Result.figure:
            return []
        return [self.figure()]

    def overview(self) -> pd.DataFrame:
        """The table worth reading first. It is `table` unless that is too long to read."""
        return self.table

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the whole result to one file, which `mf.load_result` opens without the model.

        Args:
            path: The file to write, such as "lens.safetensors".
            force: Replace the file if it exists. Otherwise an existing file is an error.
        """
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            storage.write(self, scratch)
        return target

    def to_csv(self, path: PathLike, *, force: bool = False) -> Path:
        """Write `table` at full precision. Text that a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The CSV file to write.
            force: Replace the file if it exists. Otherwise an existing file is an error.
        """
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            flat(self.table).map(_inert).rename(columns=_inert).to_csv(scratch, index=False)
        return target

    def save_figure(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the main figure as PNG, SVG or PDF (with the `export` extra), or as HTML.

        Args:
            path: The file to write. Its suffix chooses the format: .png, .svg, .pdf or .html.
            force: Replace the file if it exists. Otherwise an existing file is an error.
        """
        target = check_free(path, force=force)
        suffix = target.suffix.lower()
        check_choice("the file's suffix", suffix, (".png", ".svg", ".pdf", ".html"))
        with atomic(target) as scratch:
            if suffix == ".html":
                self.figure().write_html(scratch)
            else:
                _export(self.figure(), scratch, suffix.removeprefix("."))
        return target

    def __repr__(self) -> str:
        return "\n".join([f"{type(self).__name__}: {self.summary()}", *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        return view.fragment("verdict", self) + view.fragment("table", readable_overview(self))

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        verdict, table = view.fragment("titled_verdict", self), view.fragment("table", readable_overview(self))
        display(HTML(verdict), *self.figures()[:1], HTML(table))


kinds.register(Result)


def readable_overview(result: Result) -> ReadableTable:
    """A result's overview as the report, Jupyter and the terminal show it."""
    interval_name = "95% interval" if kinds.is_ours(type(result)) else "interval"
    return readable(result.overview(), glossary_of(type(result)), interval_name)


def _export(figure: Figure, path: Path, image_format: str) -> None:
    import_extra("kaleido", "export")
    if installed("kaleido") >= (1,) and installed("plotly") < (6, 1):
        raise InputError("Kaleido 1 draws only for plotly 6.1.1 or later. Upgrade plotly, or install 'kaleido<1'.")
    try:
        figure.write_image(path, format=image_format, width=1000, scale=2)
    except RuntimeError as error:
        raise InputError(f"Export needs Chrome or Chromium: {' '.join(str(error).split())}") from error


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_START):
        return f"'{cell}"
    return cell


def provenance(**facts: Any) -> dict[str, Any]:
    """The facts as plain values, with the versions of the libraries that computed them."""
    return plain(facts) | {"versions": dict(_versions())}


def plain(value: Any, *, finite: bool = False) -> Any:
    """A value in the types that JSON has. With `finite`, NaN and infinity become None, as strict JSON requires."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value is pd.NA or (finite and isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item, finite=finite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, finite=finite) for item in value]
    return str(value)


@cache
def _versions() -> dict[str, str]:
    # Searching the installed packages is slow, so a module that knows its own version is asked.
    versions = {name: str(import_module(name).__version__) for name in ("mechfourier", "torch", "transformers")}
    return versions | {"transformer-lens": metadata.version("transformer-lens")}
