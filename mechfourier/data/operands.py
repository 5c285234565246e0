"""Where a problem's operands stand in its prompt."""

import re
from string import Formatter
from typing import NamedTuple

from mechfourier.core.errors import InputError


class OperandPlaces(NamedTuple):
    """The index of each operand's last character, or last token."""

    a: int
    b: int


def in_template(template: str, a: int, b: int) -> OperandPlaces:
    """The places in `template.format(a=a, b=b)`. An operand that is named twice stands where it is named last."""
    formatter, values = Formatter(), {"a": a, "b": b}
    written, places = "", {}
    for literal, name, spec, conversion in formatter.parse(template):
        written += literal
        if name is not None:
            written += format(formatter.convert_field(values[name], conversion), spec or "")
            places[name] = len(written.rstrip()) - 1
    return OperandPlaces(**places)


def in_prompt(prompt: str, a: int, b: int, *, where: str) -> OperandPlaces:
    """The places found by search. Of two equal operands `a` is the first; any other doubt is refused."""
    first, second = _mentions(prompt, a), _mentions(prompt, b)
    if abs(a) == abs(b) and len(first) == 2:
        return OperandPlaces(*first)
    if abs(a) != abs(b) and len(first) == len(second) == 1:
        return OperandPlaces(first[0], second[0])
    raise InputError(
        f"{where} has the operands {a} and {b}, but its prompt {prompt[:60]!r} does not write each exactly once in "
        "digits, so it is unclear where they stand. Give positions as indices."
    )


def _mentions(prompt: str, number: int) -> list[int]:
    spellings = "|".join({str(abs(number)), f"{abs(number):,}"})
    return [found.end() - 1 for found in re.finditer(rf"(?<!\d)(?<!\d\.)(?:{spellings})(?!\.?\d)", prompt)]
