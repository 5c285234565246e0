"""Rows as every format gives them, before any column is chosen."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.decoding import BYTE_ORDER_MARK
from mechfourier.data.tables.columns import is_blank


class Record(NamedTuple):
    """One row, with the number or label that the user knows it by. In JSON each row has headers of its own."""

    row: object
    headers: tuple[object, ...]
    cells: Sequence[object]


def frame_records(frame: pd.DataFrame) -> Iterator[Record]:
    """The rows of a DataFrame. An index with a name counts as a column."""
    labels = frame.index
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    headers = tuple(frame.columns)
    for label, cells in zip(labels, frame.itertuples(index=False, name=None), strict=False):
        yield Record(label, headers, cells)


def grid_records(name: str, grid: Sequence[Sequence[object]], header_row: int, remedy: str) -> Iterator[Record]:
    """The rows under a header.

    Args:
        name: The table's name, for messages.
        grid: Equally long rows, the first of which is the header.
        header_row: The header's number in the file.
        remedy: What to do about a cell that stands to the right of the last header.
    """
    width = _width(grid[0])
    headers = tuple(grid[0][:width])
    for row, cells in enumerate(grid[1:], header_row + 1):
        if (filled := _width(cells)) > width:
            raise InputError(f"{name}, row {row}, has {filled} cells under {width} headers. {remedy}")
        first = str(cells[0]).removeprefix(BYTE_ORDER_MARK)
        if (first, *cells[1:width]) != headers:  # Files that were joined end to end repeat their header.
            yield Record(row, headers, cells[:width])


def _width(cells: Sequence[object]) -> int:
    """The number of cells up to the last that is filled."""
    width = len(cells)
    while width and is_blank(cells[width - 1]):
        width -= 1
    return width
