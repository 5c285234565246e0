"""Named columns out of CSV, TSV, JSON, JSON Lines or a DataFrame, however the file was saved."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import open_text

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_HEADER_WITHIN = 50
_Records = list[tuple[str, dict[str, Any]]]

Columns = Mapping[str, Sequence[str]]
"""For each column that is wanted, the headers that it may have."""


@dataclass(frozen=True)
class Row:
    """The wanted cells of one row, and where it stands for messages."""

    where: str
    cells: dict[str, Any]
    decimal_comma: bool = False

    def text(self, column: str) -> str:
        value = self.cells.get(column)
        if _is_blank(value) or isinstance(value, list | dict):
            raise InputError(f"{self.where} has no text for its {column}.")
        return str(value).replace("\xa0", " ").strip()  # A no-break space looks the same, but tokenizes otherwise.

    def number(self, column: str) -> Decimal:
        """A cell as a number, however a spreadsheet wrote it. Where two readings differ, neither is guessed."""
        value = self.cells.get(column)
        if _is_blank(value):
            raise InputError(f"{self.where} has no {column}.")
        if isinstance(value, Real) and not isinstance(value, bool) and abs(value) != float("inf"):
            return Decimal(str(value))
        text = str(value).strip().removeprefix("'").replace("\u2212", "-")
        if self.decimal_comma and re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
            raise InputError(f"{self.where} has the {column} {value!r}, whose mark may group thousands. Leave it out.")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}([,\s'\u2019]\d{3})+(\.\d+)?", text):
            text = re.sub(r"[,\s'\u2019]", "", text)
        if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d{1,3})?", text):
            raise InputError(f"{self.where} has the {column} {value!r}, which is not a number.")
        return Decimal(text.replace(",", "."))

    def whole_number(self, column: str) -> int:
        number, value = self.number(column), self.cells[column]
        if isinstance(value, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", value.strip()):
            raise InputError(f"{self.where} has the {column} {value!r}, whose point may group thousands. Leave it out.")
        if number != number.to_integral_value():
            raise InputError(f"{self.where} has the {column} {value!r}, which is not a whole number.")
        return int(number)


def read_table(source: PathLike | pd.DataFrame, required: Columns, optional: Columns | None = None) -> list[Row]:
    """The rows that are not blank. Headers match whatever their case and spacing, and may stand under a title."""
    delimiter = ""
    if isinstance(source, pd.DataFrame):
        name = "The DataFrame"
        _check_unique(name, list(source.columns), required)
        records: _Records = [(f"row {i}", row) for i, row in zip(source.index, source.to_dict("records"), strict=True)]
    else:
        name = str(source)
        with open_text(source) as file:
            text = file.read().rstrip("\x1a")
        if not text.strip():
            raise InputError(f"{name} is empty: row 1 should name the columns {' and '.join(required)}.")
        if Path(source).suffix.lower() in (".json", ".jsonl", ".ndjson"):
            records = _json_records(name, text)
        else:
            records, delimiter = _delimited_records(name, text, required)
    rows = []
    for where, record in records:
        if all(map(_is_blank, record.values())):
            continue
        found = match_columns(record, {**required, **(optional or {})})
        if missing := [column for column in required if column not in found]:
            raise InputError(f"{name}, {where}, has no {missing[0]!r} column. It has {list(record)}.")
        rows.append(Row(f"{name}, {where},", {column: record[key] for column, key in found.items()}, delimiter == ";"))
    if not rows:
        raise InputError(f"{name} has no rows of data.")
    if delimiter and any(str(cell).strip() in ("Total", "TOTAL", "Grand Total") for cell in rows[-1].cells.values()):
        raise InputError(f"{rows[-1].where} looks like a spreadsheet's totals. Delete it, or move it up if it is data.")
    return rows


def match_columns(headers: Iterable[Any], wanted: Columns) -> dict[str, Any]:
    known = {_canonical(header): header for header in headers}
    matches = {
        column: [known[key] for key in map(_canonical, names) if key in known] for column, names in wanted.items()
    }
    return {column: found[0] for column, found in matches.items() if found}


def _canonical(header: Any) -> str:
    return re.sub(r"[\W_]+", "", str(header)).lower()


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else not isinstance(value, list | dict) and bool(pd.isna(value))


def _check_unique(name: str, headers: list[Any], required: Columns) -> None:
    for header in match_columns(headers, required).values():
        if sum(_canonical(other) == _canonical(header) for other in headers) > 1:
            raise InputError(f"{name} has more than one {header!r} column. Keep one.")


def _delimited_records(name: str, text: str, required: Columns) -> tuple[_Records, str]:
    lines = text.split("\n")
    start, delimiter, header = _find_header(name, lines, required)
    _check_unique(name, header, required)
    body = lines[start + 1 :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    padded = f"{delimiter} " in lines[start]  # Otherwise a leading space is data, as in a token.
    records: _Records = []
    for number, cells in _cells(name, body, delimiter, len(header), start + 2, padded):
        where = f"row {start + 1 + number}"
        if len(header) == 1 and len(cells) > 1:
            cells = [body[number - 1]]
        named = len(header) - next(i for i, cell in enumerate(reversed(header)) if cell.strip())
        if any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{name}, {where}, has {len(cells)} cells under {named} headers. "
                f"Put quotation marks around any cell that holds {delimiter!r}."
            )
        if cells != header:
            records.append((where, dict(zip(header, cells + [""] * len(header), strict=False))))
    return records, delimiter


def _cells(
    name: str, lines: list[str], delimiter: str, width: int, first_row: int, padded: bool
) -> list[tuple[int, list[str]]]:
    """Each record's cells, with the number of its last line."""
    # Tab-separated files, GLUE's among them, often hold quotation marks as plain text. A quoting reader fails on
    # those or runs rows together, and then lines that all have the header's width are taken as they stand.
    bare = [(number, line.split("\t")) for number, line in enumerate(lines, 1)]
    is_regular = delimiter == "\t" and all(len(cells) == width for _, cells in bare if any(cells))
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=padded, strict=True)
    parsed: list[tuple[int, list[str]]] = []
    try:
        parsed.extend((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        if is_regular:
            return bare
        row = first_row + (parsed[-1][0] if parsed else 0)
        raise InputError(f"{name}, row {row}, has a stray quotation mark ({error}).") from error
    return bare if is_regular and any("\n" in cell for _, cells in parsed for cell in cells) else parsed


def _find_header(name: str, lines: list[str], required: Columns) -> tuple[int, str, list[str]]:
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",\t;|":
            header = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            if len(match_columns(header, required)) == len(required):
                return start, delimiter, header
    number, first = next((number, line) for number, line in enumerate(lines, 1) if line.strip())
    present = match_columns(re.split(r"[,\t;|]", first), required)
    missing = " and ".join(repr(required[column][0]) for column in required if column not in present)
    raise InputError(f"{name} has no column {missing}. Its row {number} reads {first[:120]!r}.")


def _json_records(name: str, text: str) -> _Records:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{name}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
        items = [(f"row {n}", _json_line(name, n, line)) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    else:
        items = [(f"row {number}", item) for number, item in enumerate(_json_rows(name, content), 1)]
    return [(where, item if isinstance(item, dict) else {"text": item}) for where, item in items]


def _json_line(name: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, row {number}, is not valid JSON: {error.msg}.") from error


def _json_rows(name: str, content: Any) -> list[Any]:
    """Rows from a list, from an object that wraps one, or from an object of columns."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    wrapped = [value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(wrapped) == 1:
        return wrapped[0]
    if not content or not all(isinstance(value, list | dict) for value in content.values()):
        return [content]
    try:
        return pd.DataFrame(content, dtype=object).to_dict("records")
    except ValueError as error:
        raise InputError(f"{name} has columns of different lengths.") from error
