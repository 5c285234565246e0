"""The one place where files become text."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import charset_normalizer

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.messages import brief

MAX_FILE_BYTES = 2**30
"""For files that are read whole, once unpacked. Streamed corpora have no limit."""

UNPACKERS: dict[str, Callable[..., object]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BYTE_ORDER_MARK = "\ufeff"
END_OF_FILE_MARK = "\x1a"
"""Some Windows programs end a text file with it."""

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 are only taken with a byte-order mark.
_SAMPLE_BYTES = 2**20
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
            if not streamed:
                file.seek(MAX_FILE_BYTES)
                if file.read(1):
                    raise InputError(f"{path} is too large to read whole: the limit is 1 GiB. Take a sample of it.")
                file.seek(0)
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
        encoding: Any encoding that Python knows. By default it is UTF-8, UTF-16 or Windows-1252.
        streamed: Whether the caller reads piece by piece, so that the file may have any size.
        newline: As for `open`. By default every kind of line ending becomes a line feed.
    """
    with open_bytes(path, streamed=streamed) as binary:
        if encoding is None:
            encoding = _encoding_of(path, _sample(binary))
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


def _encoding_of(path: PathLike, sample: bytes) -> str:
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False)
    if not matches:
        raise InputError(f"{path} is binary, or text that is not UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
    # The library's own ranking favours prose, and would take UTF-8 that is full of symbols for Windows-1252.
    return min((match.encoding for match in matches), key=_ENCODINGS.index)


def _sample(file: BinaryIO) -> bytes:
    """The file from its first block that is not plain ASCII, for two blocks, since a corpus may not fit in memory."""
    while block := file.read(_SAMPLE_BYTES):
        if block.isascii():
            continue
        sample = block + file.read(_SAMPLE_BYTES)
        end = len(sample)
        if file.read(1):  # In each of the encodings, two ASCII bytes at a multiple of four end a character.
            while not sample[end - 2 : end].isascii():
                end -= 4
        return sample[:end]
    return b""
