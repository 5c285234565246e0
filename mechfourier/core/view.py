"""Results as HTML, for Jupyter and for the report. The templates escape every value."""

import math
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from mechfourier.core.reading import ReadableTable

_EM_PER_LETTER, _EM_BETWEEN_COLUMNS = 0.61, 1.0
_LETTERS_BEFORE_BREAK = 14


def _width_needed(table: ReadableTable) -> int:
    """About how many ems a table takes with its text wrapped. With less room, each row is laid out as a card."""
    letters = 0
    for column in table.columns:
        unbroken = [*column.heading.split(), *column.intervals]
        longest_cell = max(map(len, column.cells))
        if column.is_text:
            longest_cell = min(longest_cell, _LETTERS_BEFORE_BREAK)
        letters += max([longest_cell, *map(len, unbroken)])
    return math.ceil(letters * _EM_PER_LETTER + len(table.columns) * _EM_BETWEEN_COLUMNS)


@cache
def templates() -> Environment:
    """The package's templates, by their paths inside it."""
    environment = Environment(
        loader=PackageLoader("mechfourier", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(width_needed=_width_needed, letters_before_break=_LETTERS_BEFORE_BREAK)
    return environment


def fragment(macro: str, content: object) -> str:
    """What one macro of `view.html` makes of `content`, with its styles, to stand alone in a notebook's cell."""
    macros = vars(templates().get_template("core/view.html").module)
    return str(macros["standalone"](macros[macro](content)))
