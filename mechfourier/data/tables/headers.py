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


def names_all(row: Iterable[object], required: Wanted) -> bool:
    return len(match_columns(row, required)) == len(required)


def missing_columns(row: Iterable[object], required: Wanted) -> str:
    """The usual names of the required columns that this row does not name, for a message."""
    found = match_columns(row, required)
    return " and ".join(brief(names[0]) for role, names in required.items() if role not in found)


def header_place(rows: Rows, required: Wanted) -> int | None:
    return next((place for place, row in enumerate(rows[: HEADER_WITHIN + 1]) if names_all(row, required)), None)


def under_header(name: str, rows: Rows, required: Wanted, remedy: str) -> pd.DataFrame:
    """The table under the first row that names the required columns. `remedy` is for a cell beyond the last header."""
    place = header_place(rows, required)
    if place is None:
        number, first = next(((number, row) for number, row in enumerate(rows, 1) if _width(row)), (1, []))
        missing = missing_columns(first, required)
        raise InputError(f"{name} has no column {missing}. Its row {number} reads {brief(list(first))}.")
    _check_is_header(name, rows[: place + 2], place, required)
    width = _width(rows[place])
    headers, kept = rows[place][:width], {}
    for number, cells in enumerate(rows[place + 1 :], place + 2):
        if (filled := _width(cells)) > width:
            raise InputError(f"{name}, row {number}, has {filled} cells under {width} headers. {remedy}")
        if not _is_repeated(cells[:width], headers):
            kept[number] = [*cells[:width], *[""] * (width - len(cells))]
    return pd.DataFrame(list(kept.values()), index=list(kept), columns=headers, dtype=object)


def _is_repeated(cells: Sequence[object], headers: Sequence[object]) -> bool:
    """Files that were joined end to end repeat their header. But in a single column, "text" may well be a text."""
    first = str(cells[0]) if cells else ""
    if len(headers) == 1 and not first.startswith(BYTE_ORDER_MARK):
        return False
    return [first.removeprefix(BYTE_ORDER_MARK), *cells[1:]] == headers


def _width(cells: Sequence[object]) -> int:
    """The number of cells up to the last that is filled."""
    return next((width for width in range(len(cells), 0, -1) if not is_blank(cells[width - 1])), 0)


def _check_is_header(name: str, rows: Rows, place: int, required: Wanted) -> None:
    """Refuse the row at this place if it may be data that happens to hold a word such as "text".

    It is the header if it names several columns, or if the rows above it are narrower, as titles are. It is
    taken with a warning if a blank row sets it apart, or if it heads a single column under one other row.
    """
    widths = [sum(not is_blank(cell) for cell in row) for row in rows]
    as_wide = [above for above in range(place) if widths[above] >= widths[place] and not _is_remark(rows[above])]
    if len(required) > 1 or not as_wide:
        return
    first = as_wide[0]
    is_set_apart = widths[place - 1] == 0 and any(widths[place + 1 : place + 2])
    is_one_column_under_a_title = widths[place] == 1 and len(as_wide) == 1
    if not is_set_apart and not is_one_column_under_a_title:
        raise InputError(
            f"{name} has no column {missing_columns(rows[first], required)}. Its row {first + 1} reads "
            f"{brief(list(rows[first]))}. Rename a column or, if row {place + 1} is the header, delete the rows above."
        )
    warn(f"Row {place + 1} of {name} is taken for its header, and the rows above it are left out.")


def _is_remark(row: Sequence[object]) -> bool:
    return str(row[0]).startswith(("# ", "sep="))


def _canonical(header: object) -> str:
    text = str(header)
    return re.sub(r"[\W_]+", "", text).lower() or text
