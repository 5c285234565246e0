"""Numbers as spreadsheets write them. Where two readings differ, the rest of the column decides, or nothing does."""

import re
from collections.abc import Iterable
from decimal import Decimal

_LONGEST = 100
_GROUPING = r"[\s'\u2019]"
_EXPONENT = r"([eE][+-]?\d{1,3})?"
_FORMS = {
    ".": re.compile(rf"[+-]?([1-9]\d{{0,2}}((,|{_GROUPING})\d{{3}})+(\.\d+)?|(\d+\.?\d*|\.\d+){_EXPONENT})"),
    ",": re.compile(rf"[+-]?([1-9]\d{{0,2}}((\.|{_GROUPING})\d{{3}})+(,\d+)?|\d+,?\d*{_EXPONENT})"),
}
"""What a number looks like under each decimal mark."""

Readings = dict[str, Decimal]
"""What a cell means under each decimal mark that it fits."""


def readings(cell: str) -> Readings:
    """None for a word, one for `2,25`, two that agree for `12`, and two that differ for `3,800`."""
    text = cell.strip().removeprefix("'").replace("\u2212", "-")
    if len(text) > _LONGEST:
        return {}
    found = {}
    for mark, form in _FORMS.items():
        if form.fullmatch(text):
            digits = re.sub(rf"[^\deE+\-{mark}]", "", text)
            found[mark] = Decimal(digits.replace(mark, "."))
    return found


def marks_shown(column: Iterable[Readings]) -> set[str]:
    """The decimal marks of the cells that can be read in one way only."""
    return {mark for found in column if len(found) == 1 for mark in found}


def is_rounded(cell: str, number: Decimal) -> bool:
    """Whether an exponent hides digits: `1.23457E+15` is a long number cut short, while `1e6` is a million."""
    _, digits, exponent = number.as_tuple()
    if int(exponent) <= 0:
        return False
    spreadsheets_shorten = "E+" in cell and abs(number) >= 10**11
    return len(digits) >= 3 or spreadsheets_shorten
