"""The one place where files become text, and where folders become lists of files."""

import codecs
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike

MAX_FILE_BYTES = 2**30
"""For files that are read whole. Streamed corpora have no limit."""


def existing(path: PathLike) -> Path:
    found = Path(path).expanduser()
    if not os.path.exists(found):  # noqa: PTH110 (Path.exists raises for a text mistaken for a name)
        raise InputError(f"There is no file or folder at {str(found)[:200]}.")
    return found


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Files of these kinds at any depth, in order, without the hidden ones that systems and editors leave."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(folder).parts)
        and path.is_file()
    )


@contextmanager
def open_text(path: PathLike, *, streamed: bool = False) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or Windows-1252 text, with any line endings."""
    path = existing(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but a file is needed here.")
    if not streamed and (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} is {size / 2**30:.1f} GiB, and the limit is 1 GiB. Take a sample of it.")
    try:
        with path.open(encoding=_encoding(path)) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        chunk = file.read(1 << 20)
        if chunk.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in chunk[:4096]:
            raise InputError(f"{path} holds zero bytes, so it is binary or unmarked UTF-16. Save it as UTF-8 text.")
        decoder, accented = codecs.getincrementaldecoder("utf-8")(), False
        try:
            while chunk:
                accented |= not decoder.decode(chunk).isascii()
                chunk = file.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            if accented or not error.object[: error.start].isascii():
                raise InputError(f"{path} mixes UTF-8 with another encoding. Save it as UTF-8.") from error
            return "cp1252"
    return "utf-8-sig"
