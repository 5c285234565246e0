"""Correlations over all the tokens of a data set, whose values wait on disk."""

import tempfile
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from scipy import stats
from torch import Tensor

from mechfourier.core.reading import Glossary
from mechfourier.engine.processes import from_every_process
from mechfourier.models.backends import Backend

SPECIAL_TOKENS: Glossary = {"special_tokens": ("label", "Whether special tokens, such as [CLS], are counted.")}
_ROUNDING = 1e-5


class Spool:
    """Named tables that grow by a row for each token, and come back one at a time, so that memory holds only one."""

    def __init__(self, backend: Backend, closing: ExitStack) -> None:
        self._backend, self._closing = backend, closing
        self._files: dict[Hashable, IO[bytes]] = {}

    def append(self, name: Hashable, values: Shaped[Tensor, "token column"]) -> None:
        """Values are kept in single precision, which is exact for token ids."""
        self._file(name).write(values.float().numpy().tobytes())

    def recall(self, name: Hashable, columns: int) -> Float[np.ndarray, "token column"]:
        file = self._file(name)
        file.seek(0)
        mine = np.fromfile(file, np.float32).reshape(-1, columns)
        return np.concatenate(from_every_process(self._backend, mine))

    def _file(self, name: Hashable) -> IO[bytes]:
        if name not in self._files:
            self._files[name] = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return self._files[name]


@contextmanager
def spooling(backend: Backend) -> Iterator[Spool]:
    with ExitStack() as closing:
        yield Spool(backend, closing)


def varies(values: Float[np.ndarray, "token *column"]) -> np.ndarray:
    """Whether each column's values differ by more than rounding."""
    return np.ptp(values, axis=0) > _ROUNDING * np.abs(values).max(axis=0)


def pearson(
    columns: Float[np.ndarray, "token column"], other: Float[np.ndarray, " token"]
) -> Float[np.ndarray, " column"]:
    """Each column's correlation with `other`. It is NaN where either is constant."""
    r, varying = np.full(columns.shape[1], np.nan), varies(columns)
    if varies(other) and varying.any():
        r[varying] = stats.pearsonr(columns[:, varying].astype(float), other[:, None].astype(float), axis=0).statistic
    return r


def spearman(
    columns: Float[np.ndarray, "token column"], other: Float[np.ndarray, " token"]
) -> Float[np.ndarray, " column"]:
    """The same for their ranks."""
    return np.where(varies(columns), pearson(stats.rankdata(columns, axis=0), stats.rankdata(other)), np.nan)


def listed_correlations(best: pd.DataFrame) -> str:
    """Each dimension's `pearson` and `layer`, for a summary."""
    parts = []
    for row in best.itertuples():
        if np.isnan(row.pearson):
            parts.append(f"{row.dim}: none, since nothing varies")
        else:
            parts.append(f"{row.dim}: {row.pearson:+.2f} in layer {row.layer}")
    if best["random_max"].isna().all():
        return f"{', '.join(parts)}."
    return f"{', '.join(parts)}. Random dimensions reach an absolute {best['random_max'].max():.2f}."
