"""The one place where files become text."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from mechfourier.core.errors import InputError, warn
from mechfourier.core.files import PathLike
from mechfourier.data.messages import brief

MAX_FILE_BYTES = 2**30
"""For files that are read whole, once unpacked. Streamed corpora have no limit."""

UNPACKERS: dict[str, Callable[..., object]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BYTE_ORDER_MARK = "\ufeff"
END_OF_FILE_MARK = "\x1a"
"""Some Windows programs end a text file with it."""

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_CODE_PAGES = {
    rb"": ("cp1252",),
    rb"[\x80-\xff](?:[A-Za-z]|(?<=[A-Za-z].))": ("cp1250",),
    rb"[\x80-\xff]{2}": ("cp1251", "cp932", "cp949", "gb18030", "big5"),
}
"""Each under what its words always hold. Otherwise chardet takes the lone × of "3 × 7" for the Russian letter Ч."""
_LEAST_CONFIDENCE = 0.002
_LARGEST_DETECTED_CORPUS = 2**24
_REMEDY = "Pass its encoding as encoding=, or save it as UTF-8."


def existing(path: PathLike) -> Path:
    """The path, checked to lead somewhere."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file or folder, but got {type(path).__name__}.")
    found = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's methods raise for a text mistaken for a name)
    if not os.path.exists(found):  # noqa: PTH110
        raise InputError(f"There is no file or folder at {str(found)[:200]}.")
    return found


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in UNPACKERS


def unpacked_name(path: Path) -> Path:
    """The path without its `.gz`, `.bz2` or `.xz`."""
    return path.with_suffix("") if is_packed(path) else path


def format_of(path: PathLike) -> str:
    """The suffix that says what a file holds, in lower case: ".csv" for both `a.CSV` and `a.csv.gz`."""
    return unpacked_name(Path(path)).suffix.lower()


@contextmanager
def open_bytes(path: PathLike, *, streamed: bool = False) -> Iterator[BinaryIO]:
    """Open a file, unpacking it as it is read. Unless it is `streamed`, it must be within the limit."""
    path = existing(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but a file is needed here.")
    opener: Callable[..., object] = UNPACKERS.get(path.suffix.lower(), open)
    try:
        with cast(BinaryIO, opener(path, "rb")) as file:
            if not streamed and _exceeds(file, MAX_FILE_BYTES):
                raise InputError(f"{path} is too large to read whole: the limit is 1 GiB. Take a sample of it.")
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def open_text(
    path: PathLike, *, encoding: str | None = None, streamed: bool = False, newline: str | None = None
) -> Iterator[TextIO]:
    """Open a file as text, past any byte-order mark.

    Args:
        path: The file, which may be compressed.
        encoding: Any encoding that Python knows. By default it is detected, but a large streamed file is UTF-8.
        streamed: Whether the caller reads piece by piece, so that the file may have any size.
        newline: As for `open`. By default every kind of line ending becomes a line feed.
    """
    with open_bytes(path, streamed=streamed) as binary:
        if encoding is None:
            is_large = streamed and _exceeds(binary, _LARGEST_DETECTED_CORPUS)
            encoding = "utf-8" if is_large else _encoding_of(path, binary.read())
            binary.seek(0)
        try:
            file = io.TextIOWrapper(binary, encoding=encoding, newline=newline)
        except (LookupError, TypeError) as error:
            raise InputError(f"encoding={brief(encoding)} is not known. Give a name such as 'cp1251'.") from error
        try:
            start = file.read(4096)
            if "\0" in start:
                raise InputError(f"{path} holds zero bytes, so it is binary or unmarked UTF-16. {_REMEDY}")
            file.seek(0)
            if start.startswith(BYTE_ORDER_MARK):
                file.read(1)
            yield file
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text throughout. {_REMEDY}") from error


def read_text(path: PathLike, encoding: str | None, *, newline: str | None = None) -> str:
    with open_text(path, encoding=encoding, newline=newline) as file:
        return file.read().rstrip(END_OF_FILE_MARK)


def _exceeds(file: BinaryIO, size: int) -> bool:
    file.seek(size)
    beyond = file.read(1)
    file.seek(0)
    return bool(beyond)


def _encoding_of(path: PathLike, data: bytes) -> str:
    data = data.removesuffix(END_OF_FILE_MARK.encode())
    pages = [page for sign, pages in _CODE_PAGES.items() if re.search(sign, data) for page in pages]
    found = chardet.detect(
        data,
        max_bytes=len(data) or 1,
        include_encodings=[*_UNICODE, *pages],
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = found["encoding"]
    if encoding is None or ("cp932" in pages and found["confidence"] < _LEAST_CONFIDENCE):
        raise InputError(f"{path} is binary, or text whose encoding cannot be told. {_REMEDY}")
    if encoding not in _UNICODE and not data.isascii():
        sample = next(line for line in data.splitlines() if not line.isascii()).decode(encoding, "replace")
        warn(f"{path} is not Unicode, and is read as {encoding}: {brief(sample)}. Is that wrong? {_REMEDY}")
    return encoding
