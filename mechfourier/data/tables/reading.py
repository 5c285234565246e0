"""From a file or a DataFrame to the columns that are wanted. Each format gives a DataFrame, indexed by row number."""

import zipfile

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
        frame = _parquet_frame(source)
    elif suffix == ".xlsx":
        frame, is_exact = _workbook_frame(source, required), False
    elif not (text := read_text(source, encoding, newline="" if of_tokens else None)).strip():
        raise InputError(f"{name} is empty: row 1 should name the columns {' and '.join(required)}.")
    elif suffix in JSON_SUFFIXES:
        frame = json_frame(name, text, required, by_line=suffix != ".json")
    else:
        (frame, delimiter), is_exact = delimited_frame(name, text, required), False

    frame = frame.loc[[not all(map(is_blank, cells)) for cells in frame.itertuples(index=False, name=None)]]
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


def _parquet_frame(path: PathLike) -> pd.DataFrame:
    with open_bytes(path) as file:
        try:
            frame = pd.read_parquet(file)
        except (ValueError, OSError, NotImplementedError) as error:
            raise _unreadable(path, "Parquet", error) from error
    return _with_named_index(frame).set_axis(range(1, len(frame) + 1))


def _workbook_frame(path: PathLike, required: Wanted) -> pd.DataFrame:
    """The one sheet that has the required columns."""
    sheets = {title: sheet.to_numpy().tolist() for title, sheet in _sheets(path).items()}
    fitting = [title for title, rows in sheets.items() if header_place(rows, required) is not None]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has such a table on each of the sheets {brief(fitting)}. Save the one you mean by itself."
        )
    rows: list[list[object]] = sheets[fitting[0]] if fitting else next(filter(None, sheets.values()), [])
    return under_header(str(path), rows, required, "Give that column a header.")


def _sheets(path: PathLike) -> dict[str, pd.DataFrame]:
    with open_bytes(path) as file:
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) <= decoding.MAX_FILE_BYTES:
                return pd.read_excel(file, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
            raise _unreadable(path, "an Excel workbook", error) from error
    raise InputError(f"{path} is too large once unpacked: the limit is 1 GiB. Take a sample of it.")


def _unreadable(path: PathLike, kind: str, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as {kind}: {brief(str(error))}. Save it again, or as CSV.")
