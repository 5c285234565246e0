"""Opening results that `Result.save` wrote."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mechfourier import fourier, outliers, overlap, training  # noqa: F401 (importing them defines every kind of result)
from mechfourier.core import storage
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result
from mechfourier.evaluation import score  # noqa: F401


def result_kinds(base: type[Result] = Result) -> Iterator[type[Result]]:
    for kind in base.__subclasses__():
        yield kind
        yield from result_kinds(kind)


def load_result(path: PathLike) -> Any:
    """A saved result, whole, with no need of its model."""
    return storage.read(Path(path).expanduser(), {kind.__name__: kind for kind in result_kinds()})
