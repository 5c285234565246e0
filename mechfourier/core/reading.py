"""Tables for people to read: percentages, few digits, intervals beside their values, and a sentence for each column."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from itertools import takewhile
from numbers import Integral, Real

import numpy as np
import pandas as pd

from mechfourier.core.errors import InputError, check_choice

Glossary = Mapping[str, tuple[str, str]]
"""For each column, its kind (a key of `FORMATS`) and a sentence on what it means."""

ANY_OTHER = "*"
"""The glossary's entry for columns that are named by the data, such as one for each dimension."""
MOST_ROWS = 40
_MOST_CHARACTERS = 300  # A finding or a sentence of advice must fit whole.
_MOST_DECIMALS = 4


def _number(value: float) -> str:
    """Three significant digits, but no more than four decimals."""
    if value == 0:
        return "0"
    if abs(value) >= 1e9:
        return f"{value:.2e}"
    decimals = 2 - Decimal(f"{value:.3g}").adjusted()
    return f"{value:z,.{min(max(decimals, 0), _MOST_DECIMALS)}f}"


def _change(value: float) -> str:
    if round(value, _MOST_DECIMALS) > 0:
        return f"+{_number(value)}"
    return _number(value)


def _share(value: float) -> str:
    """A percentage that is never rounded to none or to all."""
    if 0 < value < 0.0005:
        return "<0.1%"
    if 0.9995 <= value < 1:
        return ">99.9%"
    return f"{value:z,.1%}"


def _p_value(value: float) -> str:
    """Rounded up, so that 0.0504 does not pass for 0.05. The inner rounding forgives single precision."""
    if value < 0.001:
        return "<0.001"
    return str(Decimal(f"{value:.7f}").quantize(Decimal("0.001"), ROUND_CEILING))


def _label(value: float) -> str:
    if isinstance(value, Integral) or (float(value).is_integer() and abs(value) < 2**53):
        return str(int(value))
    if abs(value) >= 1000:
        return f"{value:.1f}"
    return f"{value:.4g}"


def _undeclared(value: float) -> str:
    """Nothing says that a tiny value is negligible here: it may be a learning rate."""
    if 0 < abs(value) < 0.01:
        return f"{value:.3g}"
    return _number(value)


FORMATS: dict[str, Callable[[float], str]] = {
    "share": _share,
    "number": _number,
    "change": _change,
    "ratio": lambda value: f"{_number(value)}×",
    "count": lambda value: f"{value:,.0f}",
    "p_value": _p_value,
    "verdict": _label,
    "label": _label,
}


@dataclass(frozen=True)
class ReadableColumn:
    """One column as text. `intervals` has an entry for each cell, which is empty where there is no interval."""

    heading: str
    kind: str
    sentence: str
    is_text: bool
    cells: list[str]
    intervals: list[str]


@dataclass(frozen=True)
class ReadableTable:
    """The first `rows` rows of a table, which has `left_out` more."""

    columns: list[ReadableColumn]
    rows: int
    left_out: int

    @property
    def labels(self) -> list[ReadableColumn]:
        """The leading columns that say what each row is."""
        return list(takewhile(lambda column: column.kind == "label", self.columns))

    @property
    def footnote(self) -> str:
        if not self.left_out:
            return ""
        return f"These are the first {self.rows} of {self.rows + self.left_out:,} rows."


def check_glossary(glossary: Glossary) -> None:
    for name, entry in glossary.items():
        if isinstance(entry, str) or len(entry) != 2:
            raise InputError(f"glossary[{name!r}] must be a kind and a sentence, such as ('share', 'How many moved.').")
        check_choice(f"The kind of the column {name}", entry[0], FORMATS)


def flat(table: pd.DataFrame) -> pd.DataFrame:
    """The table with one row of headings, and with an index that labels its rows, as `groupby` leaves, as columns."""
    if isinstance(table.columns, pd.MultiIndex):
        headings = ["_".join(str(part) for part in parts if part != "") for parts in table.columns]
        table = table.set_axis(headings, axis="columns")
    is_row_numbers = table.index.names == [None] and (table.empty or pd.api.types.is_integer_dtype(table.index))
    is_repeated = all(name in table.columns for name in table.index.names)
    return table.reset_index(drop=is_row_numbers or is_repeated, allow_duplicates=True)


def readable(table: pd.DataFrame, glossary: Glossary, interval_name: str = "interval") -> ReadableTable:
    """Columns `x_low` and `x_high` become the interval of `x`, and verdicts come straight after the rows' labels."""
    shown = flat(table.head(MOST_ROWS)).rename(columns=str)
    with_interval = [name for name in shown if f"{name}_low" in shown and f"{name}_high" in shown]
    bounds = {f"{name}_{side}" for name in with_interval for side in ("low", "high")}
    columns = []
    for name, values in shown.items():
        if name in bounds:
            continue
        kind, sentence = glossary.get(name) or glossary.get(ANY_OTHER) or ("", "")
        write = FORMATS.get(kind, _undeclared)
        if not kind and not pd.api.types.is_float_dtype(values):
            kind, write = "label", _label
        intervals = [""] * len(shown)
        if name in with_interval:
            pairs = zip(shown[f"{name}_low"], shown[f"{name}_high"], strict=True)
            intervals = [_interval(low, high, write) for low, high in pairs]
        if any(intervals):
            sentence = f"{sentence} Its {interval_name} is in brackets.".strip()
        column = ReadableColumn(
            heading=_printable(name.replace("_", " ")),
            kind=kind,
            sentence=sentence,
            is_text=not pd.api.types.is_numeric_dtype(values),
            cells=[_cell(value, write) for value in values],
            intervals=intervals,
        )
        columns.append(column)
    labels = list(takewhile(lambda column: column.kind == "label", columns))
    rest = sorted(columns[len(labels) :], key=lambda column: column.kind != "verdict")
    return ReadableTable(labels + rest, len(shown), len(table) - len(shown))


def _interval(low: float, high: float, write: Callable[[float], str]) -> str:
    if pd.isna(low) or pd.isna(high):
        return ""
    return f"({_cell(low, write)} to {_cell(high, write)})"


def _cell(value: object, write: Callable[[float], str]) -> str:
    if isinstance(value, list | tuple):
        return _printable(", ".join(_cell(item, write) for item in value) or "none")
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real) and math.isfinite(value):
        return write(value)  # type: ignore[arg-type]
    return _printable(str(value))


def _printable(text: str) -> str:
    """Short text on one line. A token may be a line break or a terminal's escape, and is then spelled out."""
    if len(text) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        text = f"{text[:half]}...{text[-half:]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
