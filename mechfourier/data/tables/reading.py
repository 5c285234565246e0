"""From a file or a DataFrame to the columns that are wanted. Each format gives a DataFrame, indexed by row number."""

import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data import decoding
from mechfourier.data.decoding import existing, format_of, open_bytes, read_text
from mechfourier.data.messages import brief
from mechfourier.data.tables.columns import Column, Table, is_blank
from mechfourier.data.tables.delimited import delimited_frame
from mechfourier.data.tables.headers import Wanted, header_place, match_columns, missing_columns, under_header
from mechfourier.data.tables.json_files import json_frame

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BINARY_TABLE_SUFFIXES = (".parquet", ".xlsx")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *BINARY_TABLE_SUFFIXES)
TOTALS = ("Total", "TOTAL", "Grand Total")


def read_table(
    source: PathLike | pd.DataFrame,
    required: Wanted,
    optional: Wanted | None = None,
    *,
    encoding: str | None = None,
    of_tokens: bool = False,
) -> Table:
    """The wanted columns, without the rows that are blank.

    Args:
        source: A DataFrame, or a file whose suffix gives its format. Any other suffix means delimited text.
        required: The columns that the table must have.
        optional: The columns to take if the table has them.
        encoding: The encoding of a text file.
        of_tokens: Whether cells may be any token, so that a carriage return and the word "Total" are data.
    """
    name, delimiter, is_exact = str(source), None, True
    if isinstance(source, pd.DataFrame):
        name, frame = "The DataFrame", _with_named_index(source)
    elif (suffix := format_of(existing(source))) == ".parquet":
        frame = _with_named_index(_by_pandas(source, "Parquet", pd.read_parquet))
        frame.index = pd.RangeIndex(1, len(frame) + 1)
    elif suffix == ".xlsx":
        frame, is_exact = _workbook_frame(source, required), False
    elif not (text := read_text(source, encoding, newline="" if of_tokens else None)).strip():
        raise InputError(f"{name} is empty: row 1 should name the columns {' and '.join(required)}.")
    elif suffix in JSON_SUFFIXES:
        frame = json_frame(name, text, required, by_line=suffix != ".json")
    else:
        (frame, delimiter), is_exact = delimited_frame(name, text, required), False

    frame = frame[~frame.map(is_blank).all(axis=1).to_numpy(bool)]
    if frame.empty:
        raise InputError(f"{name} has no rows of data.")
    if missing := missing_columns(frame.columns, required):
        raise InputError(f"{name} has no {missing} column. It has {brief(list(frame.columns))}.")
    origins = [f"{name}, row {row}," for row in frame.index]
    table = {
        role: Column(role, list(frame.columns[places]), list(frame.iloc[:, places[0]]), origins, delimiter, is_exact)
        for role, places in match_columns(frame.columns, {**required, **(optional or {})}).items()
    }
    if not is_exact and not of_tokens:
        for *above, last in (table[role].cells for role in required):
            if str(last).strip() in TOTALS and last not in above:
                raise totals_error(origins[-1])
    return table


def totals_error(origin: str) -> InputError:
    return InputError(f"{origin} looks like a spreadsheet's totals. Delete it, or move it up if it is data.")


def _with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index with a name counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named).set_axis(frame.index) if named else frame


def _workbook_frame(path: PathLike, required: Wanted) -> pd.DataFrame:
    """The one sheet that has the required columns."""
    sheets = {title: own.to_numpy().tolist() for title, own in _by_pandas(path, "an Excel workbook", _sheets).items()}
    fitting = [title for title, rows in sheets.items() if header_place(rows, required) is not None]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has such a table on each of the sheets {brief(fitting)}. Save the one you mean by itself."
        )
    rows: list[list[object]] = sheets[fitting[0]] if fitting else next(filter(None, sheets.values()), [])
    return under_header(str(path), rows, required, "Give that column a header.")


def _sheets(file: BinaryIO) -> dict[str, pd.DataFrame]:
    if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > decoding.MAX_FILE_BYTES:
        raise ValueError("it is too large once unpacked: the limit is 1 GiB")
    return pd.read_excel(file, None, header=None, dtype=object, na_filter=False, engine="openpyxl")


def _by_pandas(path: PathLike, kind: str, read: Callable[[BinaryIO], Any]) -> Any:
    with open_bytes(path) as file:
        try:
            return read(file)
        except (zipfile.BadZipFile, ValueError, OSError, KeyError, TypeError, SyntaxError, RuntimeError) as error:
            raise InputError(f"{path} cannot be read as {kind}: {brief(str(error))}. Save it as CSV.") from error
