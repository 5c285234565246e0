"""One column of a table, read as texts or as numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief

_LONGEST_NUMBER = 100
_GROUPING = r"[\s'\u2019]"
_EXPONENT = r"([eE][+-]?\d{1,3})?"
_FORMS = {
    ".": re.compile(rf"[+-]?([1-9]\d{{0,2}}((,|{_GROUPING})\d{{3}})+(\.\d+)?|(\d+\.?\d*|\.\d+){_EXPONENT})"),
    ",": re.compile(rf"[+-]?([1-9]\d{{0,2}}((\.|{_GROUPING})\d{{3}})+(,\d+)?|\d+,?\d*{_EXPONENT})"),
}
"""What a number looks like under each decimal mark, as spreadsheets write it."""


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

    def strings(self, *, allow_spaces: bool = True) -> list[str]:
        """The cells exactly as they stand. None may be empty."""
        self._check_unique()
        for origin, cell in zip(self.origins, self.cells, strict=True):
            is_missing = is_blank(cell) and not (allow_spaces and isinstance(cell, str) and cell)
            if is_missing or isinstance(cell, bytes) or not pd.api.types.is_scalar(cell):
                raise InputError(f"{origin} has no text for its {self.role}.")
        return [str(cell) for cell in self.cells]

    def names(self) -> list[str]:
        """The cells without their outer spaces and line breaks. None may be blank."""
        return [text.replace("\xa0", " ").strip() for text in self.texts()]

    def texts(self) -> list[str]:
        """The cells as a model is to read them. None may be blank."""
        texts = self.strings(allow_spaces=False)
        # Typing leaves padding, and no-break spaces, which tokenize otherwise. A line break in a cell is meant.
        return texts if self.is_exact else [text.replace("\xa0", " ").strip(" \t") for text in texts]

    def are_numbers(self) -> list[bool]:
        """For each cell, whether it can be read as a number."""
        return [bool(_readings(cell)) for cell in self.cells]

    def whole_numbers(self, limit: int) -> list[int]:
        """The cells as integers, none of them further from zero than `limit`, a power of two."""
        numbers = self.numbers(whole=True)
        for row, (cell, number) in enumerate(zip(self.cells, numbers, strict=True)):
            if number != number.to_integral_value():
                raise self.refusal(row, "which is not a whole number.")
            if abs(number) > limit:
                raise self.refusal(row, f"which is above the limit of 2**{limit.bit_length() - 1}.")
            if isinstance(cell, str) and _is_rounded(cell, number):
                raise self.refusal(row, "whose last digits may have been rounded away. Write it out in full.")
        return [int(number) for number in numbers]

    def numbers(self, *, whole: bool = False) -> list[Decimal]:
        """The cells as numbers. `whole` says that none is expected to have a fraction."""
        self._check_unique()
        column = [_readings(cell) for cell in self.cells]
        shown = {mark for found in column if len(found) == 1 for mark in found}
        numbers = []
        for row, (cell, found) in enumerate(zip(self.cells, column, strict=True)):
            if is_blank(cell):
                raise InputError(f"{self.origins[row]} has no {self.role}.")
            if not found:
                raise self.refusal(row, "which is not a number.")
            mark = min(found) if len(set(found.values())) == 1 else self._decimal_mark(str(cell), shown, whole)
            if mark is None:
                options = " or ".join(f"{number.normalize():f}" for number in found.values())
                raise self.refusal(row, f"whose mark may group thousands or start a fraction. Write {options}.")
            numbers.append(found[mark])
        return numbers

    def _decimal_mark(self, cell: str, shown: set[str], whole: bool) -> str | None:
        """The mark by which to read 3,800 or 3.800, given those that other cells show. None if it would be a guess."""
        if shown or self.delimiter == ";":  # Semicolons are what spreadsheets write where the comma is decimal.
            return min(shown) if len(shown) == 1 else None
        is_plain = (whole or self.delimiter == ",") if "," in cell else not whole
        return "." if is_plain else None

    def _check_unique(self) -> None:
        if len(self.headers) > 1:
            raise InputError(f"{self.origins[0]} stands under more than one {brief(self.headers[0])} column. Keep one.")


Table = dict[str, Column]
"""The columns that were found, by role."""


def _readings(cell: object) -> dict[str, Decimal]:
    """A cell's value under each decimal mark that it fits: none for a word, one for 2,25, two that differ for 3,800."""
    if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
        return dict.fromkeys(_FORMS, number) if (number := Decimal(str(cell))).is_finite() else {}
    text = cell.strip().removeprefix("'").replace("\u2212", "-") if isinstance(cell, str) else ""
    marks = [mark for mark, form in _FORMS.items() if len(text) <= _LONGEST_NUMBER and form.fullmatch(text)]
    return {mark: Decimal(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, ".")) for mark in marks}


def _is_rounded(cell: str, number: Decimal) -> bool:
    """Whether an exponent hides digits: `1.23457E+15` is a long number cut short, while `1e6` is a million."""
    _, digits, exponent = number.as_tuple()
    spreadsheets_shorten = "E+" in cell and abs(number) >= 10**11
    return int(exponent) > 0 and (len(digits) >= 3 or spreadsheets_shorten)
