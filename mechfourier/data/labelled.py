"""Texts, or pairs of texts, with a class or a score each."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mechfourier.core.files import PathLike
from mechfourier.data.fields import Examples
from mechfourier.data.labels import LABEL_COLUMNS, Label, parse_labels
from mechfourier.data.tables import Table, read_table
from mechfourier.data.text_columns import SECOND_TEXTS, TEXT_COLUMNS, texts_and_pairs


@dataclass(frozen=True, repr=False)
class Labelled(Examples):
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

    _columns = ("texts", "labels", "pairs")

    def __repr__(self) -> str:
        return f"Labelled({len(self):,} {'texts' if self.pairs is None else 'pairs'})"


def read_labelled(
    source: PathLike | pd.DataFrame,
    *,
    text: str | None = None,
    pair: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> Labelled:
    """A table of labelled texts. Name its columns unless they have usual names, such as `text` and `label`.

    Labels that are all whole numbers are class numbers, other numbers are scores, and anything else is a class name.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or a DataFrame.
        text: The header of the texts. If it is given, there is no second text unless `pair` is given too.
        pair: The header of the second texts.
        label: The header of the labels.
        encoding: The file's encoding. By default it is detected.
    """
    required: dict[str, Sequence[str]] = {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS}
    named = {"text": text, "pair": pair, "label": label}
    required |= {role: (header,) for role, header in named.items() if header}
    optional = None if text or pair else SECOND_TEXTS
    return labelled_from(read_table(source, required, optional, encoding=encoding))


def labelled_from(table: Table) -> Labelled:
    texts, pairs = texts_and_pairs(table)
    return Labelled(texts, parse_labels(table["label"]), pairs)
