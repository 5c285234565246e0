"""The parallel lists of a set of examples."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar, Self

import pandas as pd

from mechfourier.core.errors import InputError


class Examples:
    """A frozen dataclass whose `_columns` each have a value for every example. All but the first may be None."""

    _columns: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for name, values in self._filled().items():
            # A pandas column indexes by label. An array of sources may be pixels or samples, and no list of numbers.
            if isinstance(values, pd.Series) or (name != "sources" and hasattr(values, "tolist")):
                vars(self)[name] = values.tolist()
            if len(values) != len(self):
                raise InputError(
                    f"There are {len(self)} {self._columns[0]} but {len(values)} {name}. Give one for each."
                )
        _check_labels(vars(self).get("labels") or ())

    def __len__(self) -> int:
        return len(vars(self)[self._columns[0]])

    def take(self, rows: Sequence[int]) -> Self:
        """Some of the examples, with their labels or transcripts.

        Args:
            rows: The indices of the examples to take, in the order that you want them.
        """
        taken = {name: [values[row] for row in rows] for name, values in self._filled().items()}
        return type(self)(**vars(self) | taken)

    def _filled(self) -> dict[str, Any]:
        return {name: values for name in self._columns if (values := vars(self)[name]) is not None}


def _check_labels(labels: Sequence[object]) -> None:
    for row, label in enumerate(labels):
        if not isinstance(label, str | Real):
            raise InputError("Each example takes one label: a name or a number.")
        if pd.isna(label) or label in (float("inf"), float("-inf")):
            raise InputError(f"Example {row}, counting from 0, has the label {label}. Fill it in, or drop the example.")
