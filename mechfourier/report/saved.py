"""Opening results that `Result.save` wrote."""

from pathlib import Path
from typing import Any

import mechfourier
from mechfourier.core import kinds, storage
from mechfourier.core.files import PathLike


def our_kinds() -> list[type]:
    """Every class of result in the package, wherever it lives."""
    for package in (mechfourier, mechfourier.fourier):
        for name in dir(package):  # Public names load on first use, and loading them defines the classes.
            getattr(package, name)
    return [kind for kind in kinds.defined().values() if kinds.is_ours(kind)]


def load_result(path: PathLike) -> Any:
    """Open a saved result, with no need of its model. If its class is your own, define or import that first.

    Args:
        path: A file that `Result.save` or a command wrote.
    """
    our_kinds()
    return storage.read(Path(path).expanduser())
