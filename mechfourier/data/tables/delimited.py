"""Tables in text, with commas, tabs, semicolons or bars between the cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief
from mechfourier.data.tables.headers import HEADER_WITHIN, Wanted, check_is_header, missing_columns, names_all
from mechfourier.data.tables.records import Record, grid_records

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # For a single column, whose texts may hold any of the above.
_SPARE_COLUMNS = 8  # Room for a row that is longer than the header, which may end in mere empty cells.
_LONGEST_HEADER = 100_000


def delimited_records(name: str, text: str, required: Wanted) -> tuple[Iterator[Record], str]:
    """The rows under the header that names the required columns, and the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # pandas parses with the csv module.
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(name, lines[: HEADER_WITHIN + 1], required)
    grid = _parse(name, lines[start:], delimiter, start + 1)
    return grid_records(name, grid, start + 1, _too_long_remedy(delimiter)), delimiter


def _find_header(name: str, lines: Sequence[str], required: Wanted) -> tuple[int, str]:
    """The place of the first line that names the required columns, and the delimiter that splits it the most."""
    for place, line in enumerate(lines):
        splits = {delimiter: _split(line, delimiter) for delimiter in _NO_DELIMITER + _DELIMITERS}
        if fitting := [delimiter for delimiter, cells in splits.items() if names_all(cells, required)]:
            delimiter = max(fitting, key=lambda delimiter: len(splits[delimiter]))
            check_is_header(name, [_split(line, delimiter) for line in lines], place, required)
            return place, delimiter
    row, first = next(((row, line.strip()) for row, line in enumerate(lines, 1) if line.strip()), (1, ""))
    missing = missing_columns(re.split(f"[{_DELIMITERS}]", first[:_LONGEST_HEADER]), required)
    raise InputError(f"{name} has no column {missing}. Its row {row} reads {brief(first)}.")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _parse(name: str, lines: Sequence[str], delimiter: str, header_row: int) -> list[list[str]]:
    """The cells of these lines, the first of which is the header."""
    may_be_unquoted = _may_be_unquoted(lines, delimiter)
    try:
        grid = _read_csv(lines, delimiter, quoted=True)
    except pd.errors.ParserError as error:
        if may_be_unquoted:
            return _read_csv(lines, delimiter, quoted=False)
        raise _malformed(name, lines, delimiter, header_row) from error
    rows_ran_together = len(grid) < len(lines)
    if may_be_unquoted and rows_ran_together:
        return _read_csv(lines, delimiter, quoted=False)
    return grid


def _may_be_unquoted(lines: Sequence[str], delimiter: str) -> bool:
    """Whether each line can be a row as it stands. GLUE's files, among others, hold quotation marks as plain text."""
    if delimiter == _NO_DELIMITER:
        return all(re.match(r'"[^"]*",', line) for line in lines[1:] if line.startswith('"'))
    if delimiter == "\t":
        return len({line.count("\t") for line in lines if line.strip("\t\r\n")}) == 1
    return False


def _read_csv(lines: Sequence[str], delimiter: str, *, quoted: bool) -> list[list[str]]:
    frame = pd.read_csv(
        io.StringIO("".join(lines), newline=""),
        sep=delimiter,
        header=None,
        names=range(_most_cells(lines, delimiter)),
        dtype=object,
        na_filter=False,  # "NA" and "null" are words.
        skip_blank_lines=False,  # So that rows keep their numbers.
        skipinitialspace=quoted and _is_padded(lines, delimiter),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        engine="python",  # The C engine drops a stray quotation mark in silence.
    )
    return frame.to_numpy(na_value="").tolist()


def _most_cells(lines: Sequence[str], delimiter: str) -> int:
    return lines[0].count(delimiter) + 1 + _SPARE_COLUMNS


def _is_padded(lines: Sequence[str], delimiter: str) -> bool:
    """Whether the header has spaces after its delimiters. If not, a leading space is data, as in a token."""
    return f"{delimiter} " in lines[0]


def _malformed(name: str, lines: Sequence[str], delimiter: str, header_row: int) -> InputError:
    """The error for lines that pandas refused, with the row, which it does not tell."""
    row, most = header_row, _most_cells(lines, delimiter)
    with suppress(csv.Error):
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=_is_padded(lines, delimiter), strict=True):
            if len(cells) > most:
                return InputError(f"{name}, row {row}, has {len(cells)} cells. {_too_long_remedy(delimiter)}")
            row += 1
    return InputError(f"{name}, row {row}, has a stray quotation mark. Quote the whole cell, and double those in it.")


def _too_long_remedy(delimiter: str) -> str:
    return f"Put quotation marks around any cell that holds {delimiter!r}."
