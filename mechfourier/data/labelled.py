"""Texts, or pairs of texts, with a class or a score each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import pandas as pd
import torch
from torch import Tensor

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
        align(self, "texts", "labels", "pairs")

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Sequence[int]) -> "Labelled":
        return replace(self, texts=at(self.texts, rows), labels=at(self.labels, rows), pairs=at(self.pairs, rows))

    def __repr__(self) -> str:
        return f"Labelled({len(self):,} {'texts' if self.pairs is None else 'pairs'})"


def at(values: Any, rows: Sequence[int]) -> Any:
    return None if values is None else [values[row] for row in rows]


def align(data: Any, first: str, *others: str) -> None:
    """Check that these fields are equally long, and make lists of any pandas columns, which index by label."""
    for name in (first, *others):
        values = getattr(data, name)
        if isinstance(values, pd.Series) or (name != "sources" and hasattr(values, "tolist")):
            vars(data)[name] = values = values.tolist()
        if values is not None and len(values) != (size := len(getattr(data, first))):
            raise InputError(f"There are {size} {first} but {len(values)} {name}. Give one for each.")
        if name == "labels" and any(not isinstance(label, str | Real) for label in values or ()):
            raise InputError("Each example takes one label: a name or a number.")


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


def class_ids(labels: Sequence[Label], classes: Sequence[str], config: Any) -> Tensor:
    """Labels as a classifier's config numbers them: by name where the names are the model's, else by number."""
    if config.num_labels == 1:
        if any(isinstance(label, str) for label in labels):
            raise InputError("This model predicts a score, but the labels are names.")
        return torch.tensor([float(label) for label in labels])
    known = {str(name).casefold(): int(number) for number, name in config.id2label.items()}
    described = f"the model's {config.num_labels} classes ({', '.join(map(str, list(config.id2label.values())[:4]))}…)"
    by_name = bool(classes) and all(name.casefold() in known for name in classes)
    if classes and not by_name and len(classes) != config.num_labels:
        raise InputError(f"The data's {len(classes)} classes ({', '.join(classes[:4])}…) are not {described}.")

    def number(label: Any) -> int:
        is_place = not isinstance(label, str) and label % 1 == 0 and 0 <= label < (len(classes) or config.num_labels)
        named = known.get(str(classes[int(label)] if by_name and is_place else label).casefold())
        if is_place and not classes and named not in (None, label):
            raise InputError(f"The label {label} is both a name and a place among {described}. Give names, as strings.")
        if not is_place and (named is None or (classes and not isinstance(label, str))):
            raise InputError(f"The label {label!r} is not one of {described}.")
        return int(label) if is_place and not by_name else named  # type: ignore[return-value]

    numbers = {label: number(label) for label in dict.fromkeys(labels)}
    return torch.tensor([numbers[label] for label in labels])
