"""Texts and protein sequences, whole or as a stream."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import existing, files_in, open_text
from mechfourier.data.tables import TABLE_SUFFIXES, read_table

TEXT_COLUMNS = ("text", "sentence", "sentence1", "premise", "question", "question1", "sequence", "content")
_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas")
_TEXT_SUFFIXES = (".txt", ".text", ".raw", ".md", *_FASTA_SUFFIXES, *TABLE_SUFFIXES)
_LONGEST_LINE = 1 << 20


def read_texts(path: PathLike) -> list[str]:
    """The texts of a file, or of every text file in a folder.

    A plain file gives its lines that are not blank, a FASTA file its sequences, and a table its `text` column.
    """
    texts = list(_texts(existing(path), streamed=False))
    if not texts:
        raise InputError(f"{path} holds no text.")
    return texts


def sample_texts() -> list[str]:
    """Short model-written paragraphs on everyday subjects: enough to find outliers, and to try things out."""
    return read_texts(Path(__file__).with_name("sample_texts.txt"))


def stream_texts(corpus: PathLike | Iterable[str]) -> Iterator[str]:
    """Texts one at a time, from a file or folder of any size, a `datasets` object, or any iterable of strings."""
    if isinstance(corpus, str) or hasattr(corpus, "__fspath__"):
        yield from _texts(existing(corpus), streamed=True)  # type: ignore[arg-type]
        return
    if isinstance(corpus, Mapping):
        raise InputError(f"The corpus has the splits {list(corpus)}. Pass one of them.")
    if isinstance(corpus, pd.DataFrame):
        corpus = [row.text("text") for row in read_table(corpus, {"text": TEXT_COLUMNS})]
    for row, item in enumerate(corpus):
        text = next((item[name] for name in TEXT_COLUMNS if name in item), None) if isinstance(item, dict) else item
        if not isinstance(text, str):
            raise InputError(f"Item {row} of the corpus is {type(item).__name__}, with no text.")
        if text.strip():
            yield text


def _texts(path: Path, *, streamed: bool) -> Iterator[str]:
    for file in files_in(path, _TEXT_SUFFIXES) if path.is_dir() else [path]:
        if file.suffix.lower() in TABLE_SUFFIXES:
            yield from (row.text("text") for row in read_table(file, {"text": TEXT_COLUMNS}))
            continue
        with open_text(file, streamed=streamed) as opened:
            if file.suffix.lower() in _FASTA_SUFFIXES:
                yield from _sequences(file, opened)
            else:
                yield from filter(None, (line.strip().strip("\x1a") for line in _lines(opened)))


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
        elif (residues := "".join(line.split()).strip("\x1a").upper()) and residues[0] not in ";#":
            if not header:
                raise InputError(f"{path}, line {number}, comes before any '>' header, so this is not FASTA.")
            if stray := re.search(r"[^A-Z*.-]", residues):
                raise InputError(f"{path}, line {number}, holds {stray[0]!r}, which is not an amino acid.")
            parts.append(residues)
    if header:
        yield finished()
