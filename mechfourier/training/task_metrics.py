"""A task's own metrics, with their intervals. Each takes labels and guesses with the examples on the last axis."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import rankdata

from mechfourier.core.stats import LEVEL, interval_columns

Metric = Callable[[np.ndarray, np.ndarray], np.ndarray]
_RESAMPLES, _AT_ONCE = 1000, 100


def _shares(classes: np.ndarray, truth: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """The shares of examples that are of each class, that are guessed to be, and both, as `[3, class, ...]`."""
    by_class = [(truth == each, guesses == each) for each in classes]
    return np.array([[real.mean(-1), said.mean(-1), (real & said).mean(-1)] for real, said in by_class]).swapaxes(0, 1)


def _f1(classes: np.ndarray, truth: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    real, said, both = _shares(classes, truth, guesses)
    return np.nan_to_num(2 * both / (real + said)).mean(0)


def _matthews(classes: np.ndarray, truth: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    real, said, both = _shares(classes, truth, guesses)
    spread = np.sqrt((1 - (real**2).sum(0)) * (1 - (said**2).sum(0)))
    return np.where(spread > 0, (both - real * said).sum(0) / spread, 0)


def _pearson(truth: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    x, y = (values - values.mean(-1, keepdims=True) for values in (truth, guesses))
    return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def metric_of(name: str, classes: int, truth: np.ndarray) -> Metric:
    """F1 is over classes that do not depend on the guesses, so that all removals are scored alike."""
    metrics: dict[str, Metric] = {
        "accuracy": lambda truth, guesses: (truth == guesses).mean(-1),
        "f1": partial(_f1, np.array([1]) if classes == 2 else np.unique(truth)),
        "matthews": partial(_matthews, np.arange(classes)),
        "pearson": _pearson,
        "spearman": lambda truth, guesses: _pearson(rankdata(truth, axis=-1), rankdata(guesses, axis=-1)),
    }
    return np.errstate(divide="ignore", invalid="ignore")(metrics[name])


def by_chance(metric: Metric, classes: int, truth: np.ndarray) -> float:
    """The best score of one answer to everything. A correlation's is 0."""
    if classes == 1:
        return 0.0
    return max(float(metric(truth, np.full_like(truth, each))) for each in range(classes))


def resampled(metric: Metric, truth: np.ndarray, guesses: np.ndarray, intact: np.ndarray) -> dict[str, float]:
    """The `score`, and its `change` from the intact model's, with intervals from resampling the examples."""

    def on(rows: np.ndarray) -> np.ndarray:
        score = metric(truth[rows], guesses[rows])
        return np.stack([score, score - metric(truth[rows], intact[rows])])

    rng, size = np.random.default_rng(0), len(truth)
    drawn = np.hstack([on(rng.integers(size, size=(_AT_ONCE, size))) for _ in range(_RESAMPLES // _AT_ONCE)])
    score, change = np.vstack([on(np.arange(size)), *np.quantile(drawn, [LEVEL / 2, 1 - LEVEL / 2], 1)]).T.tolist()
    return interval_columns("score", *score) | interval_columns("change", *change)
