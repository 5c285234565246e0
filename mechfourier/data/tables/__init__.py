"""Named columns out of CSV, TSV, JSON, JSON Lines, Parquet, Excel or a DataFrame, however the file was saved."""

from mechfourier.data.tables.columns import Column, Table
from mechfourier.data.tables.headers import Wanted, match_columns
from mechfourier.data.tables.json_files import json_values
from mechfourier.data.tables.reading import (
    BINARY_TABLE_SUFFIXES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    TOTALS,
    read_table,
    totals_error,
)

__all__ = [
    "BINARY_TABLE_SUFFIXES",
    "JSON_SUFFIXES",
    "TABLE_SUFFIXES",
    "TOTALS",
    "Column",
    "Table",
    "Wanted",
    "json_values",
    "match_columns",
    "read_table",
    "totals_error",
]
