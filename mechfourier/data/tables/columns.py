"""One column of a table, read as texts or as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief
from mechfourier.data.tables.numerals import Readings, is_rounded, marks_shown, readings


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


@dataclass(frozen=True)
class Column:
    """The cells under one header.

    Attributes:
        role: What the column is wanted for, such as "answer".
        headers: The headers that name it in the table. With more than one it cannot be read.
        cells: One value for each row.
        origins: Where each row stands, for messages.
        delimiter: What separates the cells in the file, if it is delimited text.
        is_exact: Whether a program wrote the cells, as in JSON, so that none of their spaces is padding.
    """

    role: str
    headers: Sequence[object]
    cells: Sequence[object]
    origins: Sequence[str]
    delimiter: str | None = None
    is_exact: bool = False

    def take(self, rows: Sequence[int]) -> "Column":
        return replace(self, cells=[self.cells[row] for row in rows], origins=[self.origins[row] for row in rows])

    def refusal(self, row: int, reason: str) -> InputError:
        """An error that names the row and its cell, and goes on with this reason."""
        return InputError(f"{self.origins[row]} has the {self.role} {brief(self.cells[row])}, {reason}")

    def strings(self) -> list[str]:
        """The cells exactly as they stand."""
        self._check_unique()
        for origin, cell in zip(self.origins, self.cells, strict=True):
            if isinstance(cell, str) and cell:
                continue
            if is_blank(cell) or isinstance(cell, bytes) or not pd.api.types.is_scalar(cell):
                raise InputError(f"{origin} has no text for its {self.role}.")
        return [str(cell) for cell in self.cells]

    def names(self) -> list[str]:
        """The cells without their outer spaces and line breaks. None may be blank."""
        return [text.replace("\xa0", " ").strip() for text in self.texts()]

    def texts(self) -> list[str]:
        """The cells as a model is to read them. None may be blank."""
        texts = self.strings()
        for origin, text in zip(self.origins, texts, strict=True):
            if text.isspace():
                raise InputError(f"{origin} has no text for its {self.role}.")
        # Typing leaves padding, and no-break spaces, which tokenize otherwise. A line break in a cell is meant.
        return texts if self.is_exact else [text.replace("\xa0", " ").strip(" \t") for text in texts]

    def are_numbers(self) -> list[bool]:
        """For each cell, whether it can be read as a number."""
        return [bool(_readings(cell)) for cell in self.cells]

    def numbers(self) -> list[Decimal]:
        """The cells as numbers, which may have fractions."""
        return self._numbers(whole=False)

    def whole_numbers(self, limit: int) -> list[int]:
        """The cells as integers, none of them further from zero than `limit`, a power of two."""
        numbers = self._numbers(whole=True)
        for row, (cell, number) in enumerate(zip(self.cells, numbers, strict=True)):
            if number != number.to_integral_value():
                raise self.refusal(row, "which is not a whole number.")
            if abs(number) > limit:
                raise self.refusal(row, f"which is above the limit of 2**{limit.bit_length() - 1}.")
            if isinstance(cell, str) and is_rounded(cell, number):
                raise self.refusal(row, "whose last digits may have been rounded away. Write it out in full.")
        return [int(number) for number in numbers]

    def _numbers(self, *, whole: bool) -> list[Decimal]:
        self._check_unique()
        column = [_readings(cell) for cell in self.cells]
        shown = marks_shown(column)
        numbers = []
        for row, found in enumerate(column):
            if is_blank(self.cells[row]):
                raise InputError(f"{self.origins[row]} has no {self.role}.")
            if not found:
                raise self.refusal(row, "which is not a number.")
            if len(set(found.values())) == 1:
                numbers.append(next(iter(found.values())))
            elif mark := self._decimal_mark(str(self.cells[row]), shown, whole=whole):
                numbers.append(found[mark])
            else:
                options = " or ".join(f"{number.normalize():f}" for number in found.values())
                raise self.refusal(row, f"whose mark may group thousands or start a fraction. Write {options}.")
        return numbers

    def _decimal_mark(self, cell: str, shown: set[str], *, whole: bool) -> str | None:
        """The decimal mark by which to read a cell like 3,800 or 3.800, or None if that would be a guess."""
        if len(shown) == 1:
            return min(shown)
        if shown or self.delimiter == ";":  # Semicolons are what spreadsheets write where the comma is decimal.
            return None
        if "," in cell:
            return "." if whole or self.delimiter == "," else None
        return None if whole else "."

    def _check_unique(self) -> None:
        if len(self.headers) > 1:
            raise InputError(f"{self.origins[0]} stands under more than one {brief(self.headers[0])} column. Keep one.")


Table = dict[str, Column]
"""The columns that were found, by role."""


def _readings(cell: object) -> Readings:
    if isinstance(cell, str):
        return readings(cell)
    is_number = isinstance(cell, Real | Decimal) and not isinstance(cell, bool)
    if is_number and (number := Decimal(str(cell))).is_finite():
        return {".": number, ",": number}
    return {}
