"""Tables in Parquet files and Excel workbooks."""

import zipfile
from collections.abc import Iterator
from typing import BinaryIO

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data import decoding
from mechfourier.data.messages import brief
from mechfourier.data.tables.columns import is_blank
from mechfourier.data.tables.headers import HEADER_WITHIN, Wanted, check_is_header, missing_columns, names_all
from mechfourier.data.tables.records import Record, frame_records, grid_records

Grid = list[list[object]]


def parquet_records(name: str, file: BinaryIO) -> Iterator[Record]:
    try:
        frame = pd.read_parquet(file)
    except (ValueError, OSError, NotImplementedError) as error:
        raise _unreadable(name, "Parquet", error) from error
    records = frame_records(frame)
    return (record._replace(row=row) for row, record in enumerate(records, 1))


def workbook_records(name: str, file: BinaryIO, required: Wanted) -> Iterator[Record]:
    """The rows of the one sheet that has the required columns."""
    sheets = _sheets(name, file)
    headers = {}
    for title, grid in sheets.items():
        if places := [place for place, row in enumerate(grid[: HEADER_WITHIN + 1]) if names_all(row, required)]:
            headers[title] = places[0]
    if len(headers) > 1:
        raise InputError(
            f"{name} has such a table on each of the sheets {brief(list(headers))}. Save the one you mean by itself."
        )
    if not headers:
        first = next((row for grid in sheets.values() for row in grid if not all(map(is_blank, row))), [])
        raise InputError(f"{name} has no column {missing_columns(first, required)}. It starts with {brief(first)}.")
    ((title, place),) = headers.items()
    check_is_header(name, sheets[title][: place + 2], place, required)
    return grid_records(name, sheets[title][place:], place + 1, "Give that column a header.")


def _sheets(name: str, file: BinaryIO) -> dict[str, Grid]:
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= decoding.MAX_FILE_BYTES:
            frames = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
            return {title: frame.to_numpy().tolist() for title, frame in frames.items()}
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise _unreadable(name, "an Excel workbook", error) from error
    raise InputError(f"{name} is too large once unpacked: the limit is 1 GiB. Take a sample of it.")


def _unreadable(name: str, kind: str, error: Exception) -> InputError:
    return InputError(f"{name} cannot be read as {kind}: {brief(str(error))}. Save it again, or as CSV.")
