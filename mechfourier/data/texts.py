"""Texts and protein sequences, whole or as a stream."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import END_OF_FILE_MARK, existing, format_of, open_text
from mechfourier.data.folders import files_in
from mechfourier.data.messages import brief
from mechfourier.data.tables import TABLE_SUFFIXES, read_table
from mechfourier.data.text_columns import SECOND_TEXTS, TEXT_COLUMNS, warn_unread

_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas")
_TEXT_SUFFIXES = ("", ".txt", ".text", ".raw", ".md", *_FASTA_SUFFIXES, *TABLE_SUFFIXES)
_UNREADABLE_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".zst", ".arrow", ".feather", ".xls", ".ods", ".docx", ".pdf")
_LONGEST_LINE = 1 << 20


def read_texts(path: PathLike, *, encoding: str | None = None) -> list[str]:
    """The texts of a file, or of every text file in a folder.

    A plain file gives its lines that are not blank, a FASTA file its sequences, and a table its `text` column.

    Args:
        path: The file or folder. Files may be compressed with gzip, bzip2 or xz.
        encoding: The files' encoding. By default it is detected.
    """
    texts = list(_texts(existing(path), encoding, streamed=False))
    if not texts:
        raise InputError(f"{path} holds no text.")
    return texts


def sample_texts() -> list[str]:
    """Short model-written paragraphs on everyday subjects: enough to find outliers, and to try things out."""
    return read_texts(Path(__file__).with_name("sample_texts.txt"))


def stream_texts(corpus: PathLike | Iterable[str], *, encoding: str | None = None) -> Iterator[str]:
    """Texts one at a time, from a file or folder of any size, a `datasets` object, or any iterable of strings."""
    if isinstance(corpus, str | os.PathLike):
        yield from _texts(existing(corpus), encoding, streamed=True)
        return
    if isinstance(corpus, Mapping):
        raise InputError(f"The corpus has the splits {brief(list(corpus))}. Pass one of them.")
    if isinstance(corpus, pd.DataFrame):
        yield from _text_column(corpus)
        return
    for row, item in enumerate(corpus):
        text: object = item
        if isinstance(item, dict):
            text = next((item[name] for name in TEXT_COLUMNS if name in item), None)
        if not isinstance(text, str):
            raise InputError(f"Item {row} of the corpus is {type(item).__name__}, with no text.")
        if text.strip():
            yield text


def _texts(path: Path, encoding: str | None, *, streamed: bool) -> Iterator[str]:
    files = files_in(path, _TEXT_SUFFIXES, _UNREADABLE_SUFFIXES) if path.is_dir() else [path]
    for file in files:
        if format_of(file) in TABLE_SUFFIXES:
            yield from _text_column(file, encoding)
            continue
        with open_text(file, encoding=encoding, streamed=streamed) as opened:
            if format_of(file) in _FASTA_SUFFIXES:
                yield from _sequences(file, opened)
            else:
                yield from filter(None, (line.strip().strip(END_OF_FILE_MARK) for line in _lines(opened)))


def _text_column(source: Path | pd.DataFrame, encoding: str | None = None) -> list[str]:
    table = read_table(source, {"text": TEXT_COLUMNS}, SECOND_TEXTS, encoding=encoding)
    column = table.pop("text")
    for unread in table.values():
        warn_unread(column.headers[0], unread.headers[0])
    return column.texts()


def _lines(file: TextIO) -> Iterator[str]:
    """Lines, with very long ones broken at a space, so that a corpus without line breaks still streams."""
    carried = ""
    while piece := file.readline(_LONGEST_LINE):
        line, carried = carried + piece, ""
        if len(piece) == _LONGEST_LINE and not line.endswith("\n") and " " in piece:
            line, _, carried = line.rpartition(" ")
        yield line
    yield carried


def _sequences(path: Path, file: TextIO) -> Iterator[str]:
    def finished() -> str:
        if not (sequence := "".join(parts).removesuffix("*")):
            raise InputError(f"{path}, line {header}, starts a record that has no sequence.")
        return sequence

    header, parts = 0, list[str]()
    for number, line in enumerate(file, 1):
        if line.lstrip().startswith(">"):
            if header:
                yield finished()
            header, parts = number, []
            continue
        residues = "".join(line.split()).strip(END_OF_FILE_MARK).upper()
        if not residues or residues.startswith((";", "#")):
            continue
        if not header:
            raise InputError(f"{path}, line {number}, comes before any '>' header, so this is not FASTA.")
        if stray := re.search(r"[^A-Z*.-]", residues):
            raise InputError(f"{path}, line {number}, holds {stray[0]!r}, which is not an amino acid.")
        parts.append(residues)
    if header:
        yield finished()
