"""Writing that is all or nothing, and that spares earlier runs."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from mechfourier.core.errors import InputError

PathLike = str | os.PathLike[str]


def check_free(path: PathLike, *, force: bool) -> Path:
    """Refuse a path that already holds something, unless `force`."""
    path = Path(path).expanduser()
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not force:
        raise InputError(f"{path} already exists. Choose another path, or replace it with --force (force=True).")
    return path


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path for one file, which takes the place of `path` only if the block succeeds.

    The file gets the permissions of any new file, also from a writer such as safetensors, which ignores the umask.
    """
    path = Path(path).expanduser()
    _check_is_no_folder(path)
    with _scratch_in(path.parent, path) as folder:
        scratch = folder / path.name
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        scratch.unlink()
        yield scratch
        if scratch.stat().st_mode != usual_mode:
            scratch.chmod(usual_mode)
        scratch.replace(path)


@contextmanager
def atomic_files(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder. All its files move into `folder` and the `outdated` ones go, or nothing changes."""
    with _scratch_in(folder, folder) as new, _scratch_in(folder, folder) as old:
        yield new
        names = [path.name for path in new.iterdir()]
        for name in names:
            _check_is_no_folder(folder / name)
        moves = [(folder / name, old / name) for name in {*names, *outdated} if (folder / name).is_file()]
        moves += [(new / name, folder / name) for name in names]
        try:
            for source, target in moves:
                source.replace(target)
        except BaseException:
            for source, target in reversed(moves):
                if not source.exists():
                    shutil.move(target, source)
            raise


@contextmanager
def _scratch_in(folder: Path, meant_for: Path) -> Iterator[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".partial-", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {meant_for}: {getattr(error, 'strerror', None) or error}.") from error


def _check_is_no_folder(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")


def write_json(path: PathLike, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
