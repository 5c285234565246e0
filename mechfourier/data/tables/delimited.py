"""Tables in text, with commas, tabs, semicolons or bars between the cells.

The csv module splits them, since pandas's reader drops a stray quotation mark in silence or does not say where it is.
"""

import csv
import io
import re
from collections.abc import Sequence

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.tables.headers import HEADER_WITHIN, Wanted, missing_columns, under_header

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # For a single column, whose texts may hold any of the above.


def delimited_frame(name: str, text: str, required: Wanted) -> tuple[pd.DataFrame, str]:
    """The rows under the header that names the required columns, and the delimiter that splits that header the most."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline="").readlines()
    for place, line in enumerate(lines[: HEADER_WITHIN + 1]):
        splits = {delimiter: _split(line, delimiter) for delimiter in _NO_DELIMITER + _DELIMITERS}
        if fitting := [delimiter for delimiter, cells in splits.items() if not missing_columns(cells, required)]:
            delimiter = max(fitting, key=lambda delimiter: len(splits[delimiter]))
            rows = [_split(title, delimiter) for title in lines[:place]] + _rows(name, lines[place:], delimiter, place)
            break
    else:  # There is no header, and these are for the message.
        delimiter, rows = ",", [re.split(f"[{_DELIMITERS}]", line.strip()) for line in lines[:HEADER_WITHIN]]
    remedy = f"Put quotation marks around any cell that holds {delimiter!r}."
    return under_header(name, rows, required, remedy), delimiter


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _rows(name: str, lines: Sequence[str], delimiter: str, rows_above: int) -> list[list[str]]:
    """The cells of these lines, the first of which is the header."""
    is_padded = f"{delimiter} " in lines[0]  # If the header is not, a leading space is data, as in a token.
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True))
    except csv.Error as error:
        if not _may_be_unquoted(lines, delimiter):
            raise InputError(
                f"{name}, row {rows_above + len(rows) + 1}, has a stray quotation mark. "
                "Quote the whole cell, and double those in it."
            ) from error
    if len(rows) < len(lines) and _may_be_unquoted(lines, delimiter):
        return list(csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE))
    return rows


def _may_be_unquoted(lines: Sequence[str], delimiter: str) -> bool:
    """Whether each line can be a row as it stands. GLUE's files, among others, hold quotation marks as plain text."""
    if delimiter == _NO_DELIMITER:
        return all(re.match(r'"[^"]*",', line) for line in lines[1:] if line.startswith('"'))
    return delimiter == "\t" and len({line.count("\t") for line in lines if line.strip("\t\r\n")}) == 1
