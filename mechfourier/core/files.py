"""Writing that is all or nothing, and that spares earlier runs."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=path.parent, prefix=".partial-"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        scratch = folder / path.name
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        scratch.unlink()
        yield scratch
        if scratch.stat().st_mode != usual_mode:
            scratch.chmod(usual_mode)
        scratch.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_json(path: PathLike, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
