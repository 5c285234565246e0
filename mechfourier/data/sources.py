"""Whatever was passed as data, as one of four plain kinds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.data.labelled import LABEL_COLUMNS, PAIR_COLUMNS, Labelled, labelled_rows
from mechfourier.data.media import TRANSCRIPT_COLUMNS, Audio, Images, read_audio, read_images
from mechfourier.data.tables import TABLE_SUFFIXES, match_columns, read_table
from mechfourier.data.texts import TEXT_COLUMNS, read_texts

Data = list[str] | Labelled | Images | Audio
_KINDS = {"text": (list, Labelled), "image": (Images,), "audio": (Audio,)}


def as_data(data: Any, modality: str) -> Data:
    """Data for a model of this modality, from our own types, a `Path`, a `datasets` object, a DataFrame or a list."""
    if modality not in _KINDS:
        raise InputError("This model takes neither text, images nor raw audio.")
    if isinstance(data, str):
        raise InputError(f"{data[:40]!r} is one string. Pass a list of texts, or a pathlib.Path to read a file.")
    if isinstance(data, Mapping):
        raise InputError(f"The data has the splits {list(data)}. Pass one of them.")
    if isinstance(data, os.PathLike) and modality != "text":
        data = read_images(data) if modality == "image" else read_audio(data)
    elif isinstance(data, os.PathLike) and Path(data).suffix.lower() not in TABLE_SUFFIXES:
        data = read_texts(data)
    elif isinstance(data, os.PathLike | pd.DataFrame):
        rows = read_table(data, {"text": TEXT_COLUMNS}, {"label": LABEL_COLUMNS, "pair": PAIR_COLUMNS})
        data = labelled_rows(rows) if "label" in rows[0].cells else [" ".join(map(row.text, row.cells)) for row in rows]
    elif hasattr(data, "column_names"):
        data = _from_dataset(data, modality)
    elif isinstance(data, Iterable) and not isinstance(data, Labelled | Images | Audio):
        data = list(data)
        data = {"image": Images, "audio": Audio}[modality](data) if modality != "text" else _checked_texts(data)
    if not isinstance(data, _KINDS[modality]):
        raise InputError(f"This model takes {modality}, but the data is {type(data).__name__}.")
    if not len(data):
        raise InputError("The data is empty.")
    return data


def _checked_texts(texts: list[Any]) -> list[str]:
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"This model takes text, but item {row} of the data is {type(text).__name__}.")
    return texts


class _Column(Sequence[Any]):
    """A column that decodes each row only when it is asked for."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: Any) -> Any:
        value = self._dataset[row][self._name]
        if not isinstance(value, dict):
            return value
        return (value["array"], value["sampling_rate"]) if "array" in value else value["bytes"] or value["path"]


def _from_dataset(dataset: Any, modality: str) -> Data:
    if not hasattr(dataset, "__len__"):
        raise InputError("A streamed dataset has no length. Pass a sample: Dataset.from_list(list(data.take(1000))).")
    main = {"text": TEXT_COLUMNS, "image": ("image", "img"), "audio": ("audio",)}[modality]
    wanted = {"main": main, "pair": PAIR_COLUMNS, "label": LABEL_COLUMNS, "transcript": TRANSCRIPT_COLUMNS}
    found = match_columns(dataset.column_names, wanted)
    if "main" not in found:
        raise InputError(f"The dataset has no {main[0]!r} column. It has {dataset.column_names}.")
    if {"question", "sentence"} <= set(dataset.column_names):
        found |= {"main": "question", "pair": "sentence"}

    def column(name: str) -> Any:
        return list(dataset[found[name]]) if name in found else None

    classes = getattr(dataset.features[found["label"]], "names", ()) if "label" in found else ()
    if modality == "image":
        return Images(_Column(dataset, found["main"]), column("label"), classes)
    if modality == "audio":
        if hasattr(feature := dataset.features[found["main"]], "decode"):  # Its own decoder needs more libraries.
            dataset = dataset.cast_column(found["main"], type(feature)(decode=False))
        return Audio(_Column(dataset, found["main"]), column("transcript"))
    texts = _checked_texts(column("main"))
    if "label" in found:
        return Labelled(texts, column("label"), column("pair"), classes)
    return [f"{text} {pair}" for text, pair in zip(texts, column("pair"), strict=True)] if "pair" in found else texts
