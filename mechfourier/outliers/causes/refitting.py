"""How much of a removal's damage is undone by a new temperature and a bias along log frequency."""

from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.optimize import minimize
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.stats import ratio_columns
from mechfourier.interventions import patched
from mechfourier.outliers.dimensions.trials import NONE, name_of_all
from mechfourier.outliers.dimensions.zeroing import zero_dims
from mechfourier.study import INTACT, Scores, Study

_FEWEST_PIECES, _ENOUGH_PREDICTIONS = 16, 2000  # To fit two numbers.
_FLAT = 0.01  # A slope this small leaves about a ten-thousandth of a nat to gain.


def refits(study: Study, dims: list[int], counts: Tensor, predictions: Tensor) -> tuple[pd.DataFrame, list[str]]:
    """`PredictionFrequency.refit` and any notes, from each token's count and each piece's number of predictions."""
    try:
        fitting, testing = study.split()
    except InputError:
        return pd.DataFrame(), ["There is only one example, so there is no other to refit on."]
    fitting = fitting.at_most(max(_FEWEST_PIECES, int(_ENOUGH_PREDICTIONS / predictions.mean())))
    rows, intact, log_counts = [], None, counts.float().log1p()
    groups: dict[str, list[int]] = {NONE: [], **{str(dim): [dim] for dim in dims}, name_of_all(dims): dims}
    for name, group in groups.items():
        with patched(study.model, [zero_dims(group)] if group else []):
            scale, bias = _best_fit(fitting, log_counts)
            scores = _scores(testing, log_counts, scale, bias)
        intact = intact or scores
        gain, intact_gain = (own.loss - own["refitted"][:, 0] for own in (scores, intact))
        row: dict[str, Any] = {
            "removed": name,
            "temperature": 1 / scale,
            "frequency_bias": bias,
            **scores.damage_columns(intact),
        }
        damage = scores.loss - intact.loss if row["damage_low"] > 0 else gain * torch.nan
        rows.append(
            row | ratio_columns("gain", gain, scores.count) | ratio_columns("undone", gain - intact_gain, damage)
        )
    return pd.DataFrame(rows), []


def _best_fit(study: Study, log_counts: Tensor) -> list[float]:
    """The loss is convex in the two, so a few of Newton's steps find them. Each is one pass, and no logits are kept."""

    @cache
    def means(scale: float, bias: float) -> Any:
        scores = _scores(study, log_counts, scale, bias)
        return (scores["refitted"].sum(0) / scores.count.sum()).numpy()

    slopes: Any = {"jac": lambda at: means(*at)[1:3], "hess": lambda at: means(*at)[3:].reshape(2, 2)}
    return minimize(lambda at: means(*at)[0], [1, 0], method="trust-exact", tol=_FLAT, **slopes).x.tolist()


def _scores(study: Study, log_counts: Tensor, scale: float, bias: float) -> Scores:
    observe = {"refitted": partial(refitted_loss, log_counts=log_counts, scale=scale, bias=bias)}
    return study.weigh({}, observe=observe, label="Refitting").scores[INTACT]


def refitted_loss(
    logits: Float[Tensor, "row token"], targets: Int[Tensor, " row"], *, log_counts: Tensor, scale: float, bias: float
) -> Float[Tensor, "row 7"]:
    """The loss of `scale * logits + bias * log_counts`, its two slopes, and its four second derivatives."""
    logits = logits.clamp(min=-1e4)  # A token that is ruled out stays so, and gives no NaN.
    features = torch.stack([logits, log_counts[: logits.shape[1]].to(logits).expand_as(logits)], dim=1)
    log_p = (features.new_tensor([scale, bias]) @ features).log_softmax(-1)
    p, rows = log_p.exp()[:, None], torch.arange(len(logits))
    centred = features - features @ p.mT
    return torch.cat(
        [-log_p[rows, targets, None], -centred[rows, :, targets], (centred * p @ centred.mT).flatten(1)], 1
    )
