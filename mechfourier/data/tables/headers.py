"""Which row of a table is its header, and which header names which column."""

import re
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from mechfourier.core.errors import InputError, warn
from mechfourier.data.decoding import BYTE_ORDER_MARK
from mechfourier.data.messages import brief
from mechfourier.data.tables.columns import is_blank

HEADER_WITHIN = 50
"""How many rows may stand above a header."""
_REMARKS = ("# ", "sep=")

Rows = Sequence[Sequence[object]]

Wanted = Mapping[str, Sequence[str]]
"""For each role, the headers that its column may have, the likeliest first."""


def match_columns(headers: Iterable[object], wanted: Wanted) -> dict[str, list[int]]:
    """For each role that has a column, the places of the headers that name it, whatever their case and spacing.

    No column takes two roles. A role with a single name has first choice, since the user may have asked for it.
    """
    places: dict[str, list[int]] = {}
    for place, header in enumerate(headers):
        places.setdefault(_canonical(header), []).append(place)
    found = {}
    for role in sorted(wanted, key=lambda role: len(wanted[role]) > 1):
        if names := [name for name in map(_canonical, wanted[role]) if name in places]:
            found[role] = places.pop(names[0])
    return found


def missing_columns(row: Iterable[object], required: Wanted) -> str:
    """The usual names of the required columns that this row does not name. It is empty if the row names all."""
    found = match_columns(row, required)
    return " and ".join(brief(names[0]) for role, names in required.items() if role not in found)


def header_place(rows: Rows, required: Wanted) -> int | None:
    above = enumerate(rows[: HEADER_WITHIN + 1])
    return next((place for place, row in above if not missing_columns(row, required)), None)


def under_header(name: str, rows: Rows, required: Wanted, remedy: str) -> pd.DataFrame:
    """The table under the first row that names the required columns. `remedy` is for a cell beyond the last header."""
    place = header_place(rows, required)
    if place is None:
        raise _no_header(name, rows, next((place for place, row in enumerate(rows) if _width(row)), 0), required)
    if len(required) == 1:
        _check_is_header(name, rows[: place + 2], place, required)
    width = _width(rows[place])
    for number, cells in enumerate(rows[place:], place + 1):
        if (filled := _width(cells)) > width:
            raise InputError(f"{name}, row {number}, has {filled} cells under {width} headers. {remedy}")
    padded = [[*cells, *[""] * width][:width] for cells in rows[place + 1 :]]
    headers, numbers = list(rows[place][:width]), range(place + 2, len(rows) + 1)
    table = pd.DataFrame(padded, numbers, range(width), dtype=object)
    # Files that were joined end to end repeat their header. But in a single column, "text" may well be a text.
    starts = [f"{BYTE_ORDER_MARK}{headers[0]}", *headers[: width > 1]]
    is_repeated = table[0].isin(starts) & (table.iloc[:, 1:] == headers[1:]).all(axis=1)
    return table[~is_repeated].set_axis(headers, axis=1)


def _width(cells: Sequence[object]) -> int:
    """The number of cells up to the last that is filled."""
    return next((width for width in range(len(cells), 0, -1) if not is_blank(cells[width - 1])), 0)


def _no_header(name: str, rows: Rows, place: int, required: Wanted, remedy: str = "") -> InputError:
    row = list(rows[place]) if rows else []
    return InputError(
        f"{name} has no column {missing_columns(row, required)}. Its row {place + 1} reads {brief(row)}.{remedy}"
    )


def _check_is_header(name: str, rows: Rows, place: int, required: Wanted) -> None:
    """Refuse the row at this place if it may be data that happens to hold a word such as "text".

    It is the header if the rows above it are remarks, or narrower, as titles are. It is taken with a warning if a blank
    row sets it apart, or if it heads a single column under one other row.
    """
    widths = [sum(not is_blank(cell) for cell in row) for row in rows]
    as_wide = [at for at in range(place) if widths[at] >= widths[place] and not str(rows[at][0]).startswith(_REMARKS)]
    if not as_wide:
        return
    is_set_apart = widths[place - 1] == 0 and any(widths[place + 1 :])
    if not is_set_apart and not widths[place] == len(as_wide) == 1:
        remedy = f" Rename a column or, if row {place + 1} is the header, delete the rows above."
        raise _no_header(name, rows, as_wide[0], required, remedy)
    warn(f"Row {place + 1} of {name} is taken for its header, and the rows above it are left out.")


def _canonical(header: object) -> str:
    text = str(header)
    return re.sub(r"[\W_]+", "", text).lower() or text
