"""Tables in JSON and JSON Lines. These skip pandas's reader, which would turn "007" into 7 and 1 into 1.0."""

import json

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.tables.headers import Wanted, missing_columns


def json_values(name: str, text: str, object_hook: type | None = None) -> dict[int, object]:
    """The one value of a JSON file, or those of a JSON Lines file, by the line on which each starts."""
    decoder = json.JSONDecoder(object_pairs_hook=object_hook)
    lines_before = 0
    try:
        try:
            return {1: decoder.decode(text)}
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        values = {}
        for lines_before, line in enumerate(text.split("\n")):
            if line.strip():
                values[lines_before + 1] = decoder.decode(line)
        return values
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {lines_before + error.lineno}, is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} is nested too deeply, or holds a number with thousands of digits.") from error


def json_frame(name: str, text: str, required: Wanted, *, by_line: bool) -> pd.DataFrame:
    """The rows of a JSON or JSON Lines file. `by_line` says that its suffix promises one row to a line."""
    rows = json_values(name, text)
    if len(rows) == 1:
        (content,) = rows.values()
        entries = content.items() if by_line and isinstance(content, dict) else ()
        if missing_columns([key for key, value in entries if not isinstance(value, list | dict)], required):
            rows = dict(enumerate(_rows_in(name, content), 1))
    records = [row if isinstance(row, dict) else {"text": row} for row in rows.values()]
    return pd.DataFrame(records, index=list(rows), dtype=object)


def _rows_in(name: str, content: object) -> list[object]:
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
