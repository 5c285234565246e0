"""Results in the terminal."""

import io
import sys
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from mechfourier.core.reading import ReadableColumn, ReadableTable
from mechfourier.core.result import Result, readable_overview

_GAP = 2
_WIDEST_TEXT = 36


def new_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows-1252 has no σ, and a token may be any character.
    return Console(markup=False, highlight=False, emoji=False)


def print_result(console: Console, result: Result, explained: set[str]) -> None:
    with tqdm.external_write_mode():
        console.print(f"\n{result.title}", style="bold")
        console.print(result.summary(), soft_wrap=True)
        for note in result.notes:
            console.print(f"Note: {note}", style="yellow", soft_wrap=True)
        _print_table(console, readable_overview(result), explained)


def _print_table(console: Console, table: ReadableTable, explained: set[str]) -> None:
    """Print a table and its columns' sentences, but for those in `explained`, which stand under an earlier table."""
    if not table.rows:
        return
    for columns in _blocks(table, console.width):
        block = Table(box=None, pad_edge=False)
        for column in columns:
            justify = "left" if column.is_text else "right"
            block.add_column(column.heading, justify=justify, width=_width(column), overflow="fold")  # type: ignore[arg-type]
        for row in zip(*map(_cells, columns), strict=True):
            block.add_row(*row)
        console.print()
        console.print(block)
    console.print()
    if table.footnote:
        console.print(table.footnote, style="dim")
    for column in table.columns:
        line = f"{column.heading}: {column.sentence}"
        if column.sentence and line not in explained:
            console.print(line, style="dim")
            explained.add(line)


def _cells(column: ReadableColumn) -> list[str]:
    """Each value with its interval, padded so that the values line up."""
    widest = max(map(len, column.intervals))
    if not widest:
        return column.cells
    return [f"{cell} {interval:>{widest}}" for cell, interval in zip(column.cells, column.intervals, strict=True)]


def _width(column: ReadableColumn) -> int:
    """Text and headings may wrap, but a number never does."""
    widest = max(map(cell_len, [*column.heading.split(), *_cells(column)]))
    return min(widest, _WIDEST_TEXT) if column.is_text else widest


def _blocks(table: ReadableTable, width: int) -> Iterator[list[ReadableColumn]]:
    """The columns in groups that fit the terminal. Each starts with the rows' labels, as far as there is room."""

    def room(columns: list[ReadableColumn]) -> int:
        return sum(_width(column) + _GAP for column in columns) - _GAP

    labels = table.labels
    while labels and room(labels) > width // 2:
        labels.pop()
    block = list(labels)
    for column in table.columns[len(labels) :]:
        if len(block) > len(labels) and room([*block, column]) > width:
            yield block
            block = list(labels)
        block.append(column)
    yield block
