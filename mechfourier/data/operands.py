"""Where a problem's operands, and its other named spans, stand in its prompt."""

import re
from reprlib import repr as brief
from string import Formatter
from typing import Any

from mechfourier.core.errors import InputError


def in_template(template: str, a: int, b: int) -> dict[str, range]:
    """Each operand's characters in `template.format(a=a, b=b)`. One that is named twice stands where it is last."""
    formatter, values = Formatter(), {"a": a, "b": b}
    written, places = "", {}
    for literal, name, spec, conversion in formatter.parse(template):
        written += literal
        if name is not None:
            operand = format(formatter.convert_field(values[name], conversion), spec or "")
            written += operand
            places[name] = range(len(written) - len(operand.lstrip()), len(written.rstrip()))
    return places


def in_prompt(prompt: str, a: int, b: int, *, where: str) -> dict[str, range]:
    """Each operand's characters, found by search. Of two equal ones `a` is the first; any other doubt is refused."""
    first, second = _mentions(prompt, a), _mentions(prompt, b)
    if abs(a) == abs(b) and len(first) == 2:
        return {"a": first[0], "b": second[1]}
    if abs(a) != abs(b) and len(first) == len(second) == 1:
        return {"a": first[0], "b": second[0]}
    raise InputError(
        f"{where} has the operands {a} and {b}, but its prompt {prompt[:60]!r} does not write each exactly once in "
        "digits, so it is unclear where they stand. Give positions as indices."
    )


def _mentions(prompt: str, number: int) -> list[range]:
    spellings, sign = "|".join({str(abs(number)), f"{abs(number):,}"}), "-?" if number < 0 else ""
    return [range(*found.span()) for found in re.finditer(rf"{sign}(?<!\d)(?<!\d\.)(?:{spellings})(?!\.?\d)", prompt)]


def span_in(prompt: str | list[int], span: Any, *, where: str) -> range:
    """The characters, or the tokens, that a piece of the prompt's text or a `(start, stop)` stands for."""
    if isinstance(span, str) and isinstance(prompt, str) and span.strip():
        found = list(re.finditer(re.escape(span), prompt))
        # "Ann" beside "Anna" means the whole word.
        words = list(re.finditer(rf"(?<!\w){re.escape(span.strip())}(?!\w)", prompt))
        if len(found := found if len(found) == 1 else words) != 1:
            raise InputError(
                f"{where} is {span!r}, which the prompt {prompt[:60]!r} does not hold exactly once. "
                "Give it as (start, stop), in characters."
            )
        return range(*found[0].span())
    bounds = span.tolist() if hasattr(span, "tolist") else span
    match bounds:
        case [int(start), int(stop)] if 0 <= start < stop <= len(prompt):
            return range(start, stop)
    raise InputError(f"{where} is {brief(span)}, but must be a piece of its prompt, or a (start, stop) inside it.")
