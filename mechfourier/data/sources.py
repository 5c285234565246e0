"""Whatever was passed as data, as one of a few plain kinds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechfourier.core.errors import InputError, warn
from mechfourier.core.files import PathLike
from mechfourier.data.chats import Chats
from mechfourier.data.decoding import format_of
from mechfourier.data.labelled import Labelled, labelled_from
from mechfourier.data.labels import LABEL_COLUMNS
from mechfourier.data.media import TRANSCRIPT_COLUMNS, Audio, Images, read_audio, read_images
from mechfourier.data.messages import brief
from mechfourier.data.tables import TABLE_SUFFIXES, Wanted, match_columns, read_table
from mechfourier.data.text_columns import SECOND_TEXTS, TEXT_COLUMNS, text_roles, texts_and_pairs
from mechfourier.data.texts import read_texts
from mechfourier.data.token_rows import TokenRows

Data = list[str] | Labelled | Chats | TokenRows | Images | Audio
_CHAT_COLUMNS = ("messages", "tools", "chat_template_kwargs")
_KINDS: dict[str, tuple[type[Data], ...]] = {
    "text": (list, Labelled, Chats, TokenRows),
    "image": (Images,),
    "audio": (Audio,),
}


def as_data(data: object, modality: str, encoding: str | None = None) -> Data:
    """Data for a model of this modality, from our own types, a `Path`, a `datasets` object, a DataFrame or a list.

    `encoding` is that of the files at a path.
    """
    if modality not in _KINDS:
        raise InputError("This model takes neither text, images nor raw audio.")
    if isinstance(data, str):
        raise InputError(f"{brief(data)} is one string. Pass a list of texts, or a pathlib.Path to read a file.")
    if isinstance(data, Mapping) and (columns := _chats_or_ids(data)) is not None:
        data = columns
    if isinstance(data, Mapping):
        raise InputError(f"The data has the splits {brief(list(data))}. Pass one of them.")
    converted = _converted(data, modality, encoding)
    if not isinstance(converted, _KINDS[modality]):
        raise InputError(f"This model takes {modality}, but the data is {type(converted).__name__}.")
    if not len(converted):
        raise InputError("The data is empty.")
    return converted


def _converted(data: Any, modality: str, encoding: str | None) -> object:
    if isinstance(data, os.PathLike):
        return _from_path(data, modality, encoding)
    if isinstance(data, pd.DataFrame):
        return _from_table(data)
    if hasattr(data, "column_names"):
        may_be_other = hasattr(data, "__len__") and not {"messages", "input_ids"}.isdisjoint(data.column_names)
        return (may_be_other and _chats_or_ids(data[:])) or _from_dataset(data, modality)
    if not isinstance(data, Iterable):
        return data
    if modality == "image":
        return Images(list(data))
    if modality == "audio":
        return Audio(list(data))
    return _from_items(data.tolist() if hasattr(data, "tolist") else list(data))


def _chats_or_ids(columns: Any) -> Chats | TokenRows | None:
    """From a table or a mapping of columns, such as a tokenizer returns."""
    if "messages" not in columns or isinstance(next(iter(columns["messages"]), ""), str):
        if "input_ids" not in columns or any(name in columns for name in TEXT_COLUMNS):
            return None
        if any(name in columns for name in LABEL_COLUMNS):
            warn("Token ids are run as texts, so their labels are not used. To score by labels, give the texts.")
        return TokenRows.of(list(columns["input_ids"]), columns.get("attention_mask"))
    if isinstance(next(iter(columns["messages"]), None), Mapping):  # One conversation.
        return Chats([columns])
    return Chats(pd.DataFrame({name: list(columns[name]) for name in _CHAT_COLUMNS if name in columns}))


def _from_items(items: list[Any]) -> Data:
    """The first item says what they all are."""
    first = items[0] if items else ""
    if isinstance(first, Mapping) and (columns := _chats_or_ids(pd.DataFrame(items))) is not None:
        return columns
    inner = first if isinstance(first, str | bytes | Mapping) or not np.iterable(first) else next(iter(first), None)
    if isinstance(inner, Mapping) and "role" in inner:
        return Chats(items)
    return TokenRows.of(items) if hasattr(inner, "__index__") or isinstance(inner, float) else _checked_texts(items)


def _from_path(path: PathLike, modality: str, encoding: str | None) -> Data:
    if modality == "image":
        return read_images(path, encoding=encoding)
    if modality == "audio":
        return read_audio(path, encoding=encoding)
    if format_of(path) in TABLE_SUFFIXES and not os.path.isdir(path):  # noqa: PTH112 (Path raises for a long name)
        return _from_table(path, encoding)
    return read_texts(path, encoding=encoding)


def _from_table(source: PathLike | pd.DataFrame, encoding: str | None = None) -> Data:
    others = {name: (name,) for name in (*_CHAT_COLUMNS, "input_ids", "attention_mask")}
    required = {"text": (*TEXT_COLUMNS, "messages", "input_ids")}  # Either can stand in for the texts.
    table = read_table(source, required, {"label": LABEL_COLUMNS, **SECOND_TEXTS, **others}, encoding=encoding)
    if (found := _chats_or_ids({role: column.cells for role, column in table.items()})) is not None:
        return found
    if "text" not in table:
        raise InputError(
            "The column 'messages' holds text, not lists of messages. Give chats as JSON Lines or Parquet."
        )
    if "label" in table:
        return labelled_from(table)
    return _joined(*texts_and_pairs(table))


def _joined(texts: list[str], pairs: list[str] | None) -> list[str]:
    if pairs is None:
        return texts
    return [f"{text} {pair}" for text, pair in zip(texts, pairs, strict=True)]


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
        if "array" in value:
            return value["array"], value["sampling_rate"]
        return value["bytes"] or value["path"]


_DATASET_COLUMNS: dict[str, Wanted] = {
    "text": {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS, **SECOND_TEXTS},
    "image": {"image": ("image", "img"), "label": LABEL_COLUMNS},
    "audio": {"audio": ("audio",), "transcript": TRANSCRIPT_COLUMNS},
}


def _from_dataset(dataset: Any, modality: str) -> Data:
    if not hasattr(dataset, "__len__"):
        raise InputError("A streamed dataset has no length. Pass a sample: Dataset.from_list(list(data.take(1000))).")
    places = match_columns(dataset.column_names, _DATASET_COLUMNS[modality])
    headers = {role: dataset.column_names[found[-1]] for role, found in places.items()}
    if modality not in headers:
        raise InputError(f"The dataset has no {modality!r} column. It has {brief(dataset.column_names)}.")

    def column(role: str) -> list[Any] | None:
        return list(dataset[headers[role]]) if role in headers else None

    if modality == "audio":
        feature = dataset.features[headers["audio"]]
        if hasattr(feature, "decode"):  # Its own decoder needs more libraries.
            dataset = dataset.cast_column(headers["audio"], type(feature)(decode=False))
        return Audio(_Column(dataset, headers["audio"]), column("transcript"))
    labels = column("label")
    classes = () if labels is None else getattr(dataset.features[headers["label"]], "names", ())
    if modality == "image":
        return Images(_Column(dataset, headers["image"]), labels, classes)
    texts, *second = (_checked_texts(list(dataset[headers[role]])) for role in text_roles(headers))
    pairs = second[0] if second else None
    return _joined(texts, pairs) if labels is None else Labelled(texts, labels, pairs, classes)
