"""The files of a folder that hold data."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from mechfourier.core.errors import InputError, warn
from mechfourier.data.decoding import format_of, is_packed, unpacked_name
from mechfourier.data.tables.reading import BINARY_TABLE_SUFFIXES

_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")


def files_in(folder: Path, suffixes: Collection[str], unreadable: Collection[str]) -> list[Path]:
    """The files at any depth, in order, without the hidden ones that systems and editors leave.

    Args:
        folder: Where to look. Links to other folders are followed.
        suffixes: The formats that are wanted. An empty suffix stands for a compressed file with no other.
        unreadable: Formats that may well hold such data, but that have no reader. They get a warning.
    """
    files = sorted(_walk(folder, visited=set()))
    if skipped := [file for file in files if format_of(file) in unreadable]:
        warn(f"{len(skipped)} file(s), such as {skipped[0]}, are left out: their format cannot be read. Convert them.")
    wanted = [file for file in files if format_of(file) in suffixes and file.suffix]
    if copies := {file for file in wanted if is_packed(file) and unpacked_name(file).is_file()}:
        warn(f"{len(copies)} compressed file(s), such as {min(copies)}, are left out for their unpacked namesakes.")
    return [file for file in wanted if file not in copies]


def only_one(candidates: Iterable[Path]) -> Path:
    """The one path that can be meant. A workbook, Parquet or compressed file gives way to a plain one, its export."""
    paths = sorted(candidates)
    plain = [path for path in paths if not is_packed(path) and format_of(path) not in BINARY_TABLE_SUFFIXES]
    chosen, *rivals = plain or paths
    if rivals:
        raise InputError(f"{chosen.parent} has both {chosen.name} and {rivals[0].name}. Keep one.")
    if len(paths) > 1:
        warn(f"{chosen} is read, and not {' or '.join(path.name for path in paths if path != chosen)}.")
    return chosen


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Each folder is listed once, under its own name if it has one in the tree, however many links lead to it."""
    links = []
    for parent, subfolders, names in os.walk(folder, onerror=_refuse):
        here = Path(parent)
        if here.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(here.resolve())
        subfolders[:] = [name for name in subfolders if not name.startswith(_HIDDEN_PREFIXES)]
        links += [here / name for name in subfolders if (here / name).is_symlink()]
        yield from (here / name for name in names if not name.startswith(_HIDDEN_PREFIXES))
    for link in sorted(links):
        if not link.parent.resolve().is_relative_to(link.resolve()):  # A link upwards would bring in other data.
            yield from _walk(link, visited)


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
