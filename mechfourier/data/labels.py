"""What labels mean: in a table's column, and to a classifier."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol
from unicodedata import normalize

import torch
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief
from mechfourier.data.tables import Column

LABEL_COLUMNS = ("label", "labels", "gold_label", "class_index", "class", "fine_label", "score", "is_duplicate")

Label = int | float | str

_SPREADSHEET_ERROR = re.compile(r"NaN|#N/A|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")
_GAP = re.compile(r"[+-]?(nan|inf|infinity)|<?n/?a>?|null|none|[-?.]+", re.IGNORECASE)
"""Ways to write that a number is missing. Among words, some of them are fair class names."""
_DECORATED_NUMBER = re.compile(r"[\W\d]*\d|\W*\d+[.,]\d+\W+")
"""Such as $3.50 and 12.5%, which are scores with a sign to remove rather than class names."""
_LARGEST = 2**53


class ClassifierConfig(Protocol):
    num_labels: int
    id2label: Mapping[int, str]


def parse_labels(column: Column) -> list[Label]:
    """Class numbers if all the labels are whole numbers, scores if they are other numbers, and otherwise names."""
    names = column.names()
    if is_meant_for_numbers(column):
        numbers = column.numbers()
        for row, number in enumerate(numbers):
            if abs(number) > _LARGEST:
                raise column.refusal(row, "which is above the limit of 2**53.")
        if all(number == number.to_integral_value() for number in numbers):
            return [int(number) for number in numbers]
        return [float(number) for number in numbers]
    for row, name in enumerate(names):
        if _SPREADSHEET_ERROR.fullmatch(name):
            raise column.refusal(row, "which marks a missing value. Fill it in, or delete the row.")
    first_spelling: dict[str, str] = {}
    return [first_spelling.setdefault(normalize("NFKC", name).casefold(), name) for name in names]


def is_meant_for_numbers(column: Column) -> bool:
    """Whether the column is meant to hold numbers, so that any other cell in it is a mistake and not a word."""
    numerals, others = [], []
    for name, is_number in zip(column.names(), column.are_numbers(), strict=True):
        if is_number or _DECORATED_NUMBER.fullmatch(name):
            numerals.append(name)
        else:
            others.append(name)
    if not numerals:
        return False
    words = {name for name in others if not _GAP.fullmatch(name) and not _SPREADSHEET_ERROR.fullmatch(name)}
    has_fractions = any(re.search(r"[.,]\d*[1-9]", numeral) for numeral in numerals)
    return len(numerals) > len(others) or not words or (has_fractions and len(words) == 1)


def class_ids(labels: Sequence[Label], classes: Sequence[str], config: ClassifierConfig) -> Tensor:
    """Labels as a classifier's config numbers them: by name where the names are the model's, else by number."""
    if config.num_labels == 1:
        if any(isinstance(label, str) for label in labels):
            raise InputError("This model predicts a score, but the labels are names.")
        return torch.tensor([float(label) for label in labels])
    known = {str(name).casefold(): int(number) for number, name in config.id2label.items()}
    described = f"the model's {config.num_labels} classes ({_first_few(list(config.id2label.values()))})"
    by_name = bool(classes) and all(name.casefold() in known for name in classes)
    if classes and not by_name and len(classes) != config.num_labels:
        raise InputError(f"The data's {len(classes)} classes ({_first_few(classes)}) are not {described}.")

    def class_id(label: Label) -> int:
        named = known.get(str(label).casefold())
        if not isinstance(label, str) and label % 1 == 0 and 0 <= label < (len(classes) or config.num_labels):
            place = int(label)
            if not classes and named not in (None, place):
                raise InputError(
                    f"The label {label} is both a name and a place among {described}. Give names, as strings."
                )
            return known[classes[place].casefold()] if by_name else place
        if named is None or (classes and not isinstance(label, str)):
            raise InputError(f"The label {brief(label)} is not one of {described}.")
        return named

    ids = {label: class_id(label) for label in dict.fromkeys(labels)}
    return torch.tensor([ids[label] for label in labels])


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(str(name)[:40] for name in names[:4]) + "…"
