"""Texts, or pairs of texts, with a class or a score each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.tables import Row, read_table
from mechfourier.data.texts import TEXT_COLUMNS

PAIR_COLUMNS = ("pair", "text_pair", "sentence2", "hypothesis", "question2")
LABEL_COLUMNS = ("label", "labels", "gold_label", "class_index", "class", "fine_label", "score", "is_duplicate")

Label = int | float | str


@dataclass(frozen=True, repr=False)
class Labelled:
    """Inputs for a sequence classifier.

    Attributes:
        texts: One text for each example.
        labels: Class names, class numbers, or floats for a regression.
        pairs: A second text for each example.
        classes: What the class numbers stand for, where that is known.
    """

    texts: Sequence[str]
    labels: Sequence[Label]
    pairs: Sequence[str] | None = None
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_aligned("texts", self.texts, labels=self.labels, pairs=self.pairs)

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Sequence[int]) -> "Labelled":
        return replace(self, texts=at(self.texts, rows), labels=at(self.labels, rows), pairs=at(self.pairs, rows))

    def __repr__(self) -> str:
        return f"Labelled({len(self):,} {'texts' if self.pairs is None else 'pairs'})"


def at(values: Any, rows: Sequence[int]) -> Any:
    return None if values is None else [values[row] for row in rows]


def check_aligned(name: str, values: Sequence[Any], **others: Sequence[Any] | None) -> None:
    for other, given in others.items():
        if given is not None and len(given) != len(values):
            raise InputError(f"There are {len(values)} {name} but {len(given)} {other}. Give one for each.")


def read_labelled(
    source: PathLike | pd.DataFrame, *, text: str | None = None, pair: str | None = None, label: str | None = None
) -> Labelled:
    """A table of labelled texts. Name its columns unless they have usual names, such as `text` and `label`.

    Labels that are all whole numbers are class numbers, other numbers are scores, and anything else is a class name.
    """
    required = {"text": (text,) if text else TEXT_COLUMNS, "label": (label,) if label else LABEL_COLUMNS}
    if pair:
        return labelled_rows(read_table(source, required | {"pair": (pair,)}))
    return labelled_rows(read_table(source, required, None if text else {"pair": PAIR_COLUMNS}))


def labelled_rows(rows: list[Row]) -> Labelled:
    pairs = [row.text("pair") for row in rows] if "pair" in rows[0].cells else None
    return Labelled([row.text("text") for row in rows], parse_labels(rows), pairs)


def parse_labels(rows: list[Row]) -> list[Any]:
    names = [row.text("label") for row in rows]
    if sum(not re.fullmatch(r"[\W\d]*\d([eE][+-]?\d+)?", name) for name in names) * 2 >= len(names):
        spelling: dict[str, str] = {}
        return [spelling.setdefault(name.casefold(), name) for name in names]
    numbers = [row.number("label") for row in rows]
    kind = int if all(number == number.to_integral_value() for number in numbers) else float
    return [kind(number) for number in numbers]
