"""What every analysis returns."""

import numbers
from dataclasses import dataclass, field
from functools import cache
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core import storage
from mechfourier.core.errors import InputError, check_choice, import_extra
from mechfourier.core.files import PathLike, atomic, check_free

_ROWS_SHOWN = 40
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    """A finished analysis. It holds no model and no graph, and shows itself in Jupyter.

    Attributes:
        table: The numbers, one observation to a row.
        provenance: What produced them: model, size of the data, options, seed and versions.
        notes: Warnings to read before the numbers.
    """

    title: ClassVar[str]

    table: pd.DataFrame
    provenance: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def summary(self) -> str:
        """The finding in a sentence or two."""
        raise NotImplementedError

    def figure(self) -> Figure:
        """The main figure."""
        raise NotImplementedError

    def figures(self) -> list[Figure]:
        """Every figure, the main one first."""
        return [self.figure()]

    def overview(self) -> pd.DataFrame:
        """The table worth reading first. It is `table` unless that is too long to read."""
        return self.table

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the whole result to one file, which `mf.load_result` opens without the model."""
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            storage.write(self, scratch)
        return target

    def to_csv(self, path: PathLike, *, force: bool = False) -> Path:
        """Write `table`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            self.table.map(_inert).rename(columns=_inert).to_csv(scratch, index=False)
        return target

    def save_figure(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the main figure as PNG, SVG or PDF (with the `export` extra), or as HTML."""
        target = check_free(path, force=force)
        check_choice("the file's suffix", target.suffix.lower(), (".png", ".svg", ".pdf", ".html"))
        with atomic(target) as scratch:
            if target.suffix.lower() == ".html":
                self.figure().write_html(scratch)
                return target
            import_extra("kaleido", "export")
            try:
                self.figure().write_image(scratch, format=target.suffix[1:].lower(), width=1000, scale=2)
            except RuntimeError as error:
                raise InputError(f"Export needs Chrome or Chromium: {' '.join(str(error).split())}") from error
        return target

    def __repr__(self) -> str:
        return "\n".join([f"{type(self).__name__}: {self.summary()}", *(f"Note: {note}" for note in self.notes)])

    def _summary_html(self) -> str:
        notes = "".join(f'<p class="note"><b>Note:</b> {escape(note)}</p>' for note in self.notes)
        return f"<p>{escape(self.summary())}</p>{notes}"

    def _table_html(self) -> str:
        table = readable(self.overview())
        rows = table.to_html(index=False, max_rows=_ROWS_SHOWN, float_format="{:.4g}".format, na_rep="", border=0)
        return f'<div class="table">{rows}</div>' if len(table) else ""

    def _repr_html_(self) -> str:
        return self._summary_html() + self._table_html()

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        display(HTML(f"<h4>{escape(self.title)}</h4>{self._summary_html()}"), self.figure(), HTML(self._table_html()))


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its empty whole numbers as blanks, which pandas would print as <NA>."""
    return table.assign(**{name: table[name].astype(object).fillna("") for name in table.select_dtypes("Int64")})


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_START) else cell


def provenance(**facts: Any) -> dict[str, Any]:
    """The facts as plain values, with the versions of the libraries that computed them."""
    return {name: _plain(fact) for name, fact in facts.items()} | {"versions": dict(_versions())}


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


@cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("mechfourier", "torch", "transformers", "transformer-lens")}
