"""The parallel lists of a set of examples."""

from collections.abc import Sequence, Sized
from numbers import Real
from typing import TypeVar

import pandas as pd

from mechfourier.core.errors import InputError

Item = TypeVar("Item")


def at(values: Sequence[Item], rows: Sequence[int]) -> list[Item]:
    return [values[row] for row in rows]


def optional_at(values: Sequence[Item] | None, rows: Sequence[int]) -> list[Item] | None:
    return None if values is None else at(values, rows)


def align(data: object, first: str, *others: str) -> None:
    """Check that these fields are equally long, and make lists of any pandas columns, which index by label."""
    fields: dict[str, Sized | None] = vars(data)
    for name in (first, *others):
        values = fields[name]
        # An array of sources may be a batch of pixels or samples, which is no list of Python numbers.
        if isinstance(values, pd.Series) or (name != "sources" and hasattr(values, "tolist")):
            fields[name] = values.tolist()  # type: ignore[union-attr]
    size = len(getattr(data, first))
    for name in others:
        if (values := fields[name]) is not None and len(values) != size:
            raise InputError(f"There are {size} {first} but {len(values)} {name}. Give one for each.")


def check_labels(labels: Sequence[object]) -> None:
    for row, label in enumerate(labels):
        if not isinstance(label, str | Real):
            raise InputError("Each example takes one label: a name or a number.")
        if pd.isna(label) or label in (float("inf"), float("-inf")):
            raise InputError(f"Example {row}, counting from 0, has the label {label}. Fill it in, or drop the example.")
