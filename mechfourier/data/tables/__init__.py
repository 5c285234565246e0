"""Named columns out of CSV, TSV, JSON, JSON Lines, Parquet, Excel or a DataFrame, however the file was saved."""

from mechfourier.data.tables.columns import Column, Table
from mechfourier.data.tables.headers import Wanted, match_columns
from mechfourier.data.tables.reading import TABLE_SUFFIXES, read_table

__all__ = ["TABLE_SUFFIXES", "Column", "Table", "Wanted", "match_columns", "read_table"]
