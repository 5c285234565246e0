"""From a file or a DataFrame to the columns that are wanted."""

from collections.abc import Iterable

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import END_OF_FILE_MARK, existing, format_of, open_bytes, open_text
from mechfourier.data.messages import brief
from mechfourier.data.tables.binary_files import parquet_records, workbook_records
from mechfourier.data.tables.columns import Column, Table, is_blank
from mechfourier.data.tables.delimited import delimited_records
from mechfourier.data.tables.headers import Wanted, match_columns, missing_columns
from mechfourier.data.tables.json_files import json_records
from mechfourier.data.tables.records import Record, frame_records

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
    wanted = {**required, **(optional or {})}
    if isinstance(source, pd.DataFrame):
        return _columns("The DataFrame", frame_records(source), required, wanted)
    name, suffix = str(source), format_of(existing(source))
    if suffix == ".parquet":
        with open_bytes(source) as file:
            return _columns(name, parquet_records(name, file), required, wanted)
    if suffix in JSON_SUFFIXES:
        text = _text(source, required, encoding)
        return _columns(name, json_records(name, text, required, by_line=suffix != ".json"), required, wanted)
    if suffix == ".xlsx":
        with open_bytes(source) as file:
            table = _columns(name, workbook_records(name, file, required), required, wanted)
    else:
        text = _text(source, required, encoding, newline="" if of_tokens else None)
        records, delimiter = delimited_records(name, text, required)
        table = _columns(name, records, required, wanted, delimiter)
    if not of_tokens:
        _check_no_totals(table[role] for role in required)
    return table


def totals_error(origin: str) -> InputError:
    return InputError(f"{origin} looks like a spreadsheet's totals. Delete it, or move it up if it is data.")


def _text(path: PathLike, required: Wanted, encoding: str | None, newline: str | None = None) -> str:
    with open_text(path, encoding=encoding, newline=newline) as file:
        text = file.read().rstrip(END_OF_FILE_MARK)
    if not text.strip():
        raise InputError(f"{path} is empty: row 1 should name the columns {' and '.join(required)}.")
    return text


def _columns(
    name: str, records: Iterable[Record], required: Wanted, wanted: Wanted, delimiter: str | None = None
) -> Table:
    origins: list[str] = []
    cells: dict[str, list[object]] = {role: [] for role in wanted}
    named_by: dict[str, list[object]] = {}
    headers: tuple[object, ...] | None = None
    for record in records:
        if all(map(is_blank, record.cells)):
            continue
        origins.append(f"{name}, row {record.row},")
        if record.headers != headers:
            headers, places = record.headers, match_columns(record.headers, wanted)
            if missing := missing_columns(headers, required):
                raise InputError(f"{origins[-1]} has no {missing} column. It has {brief(list(headers))}.")
            named_by |= {role: [headers[place] for place in found] for role, found in places.items()}
        for role, column in cells.items():
            column.append(record.cells[places[role][0]] if role in places else None)
    if not origins:
        raise InputError(f"{name} has no rows of data.")
    return {role: Column(role, names, cells[role], origins, delimiter) for role, names in named_by.items()}


def _check_no_totals(columns: Iterable[Column]) -> None:
    for column in columns:
        *above, last = column.cells
        if str(last).strip() in TOTALS and last not in above:
            raise totals_error(column.origins[-1])
