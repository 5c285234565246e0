"""What predictions would score if they had nothing to do with their own problem's answer."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from scipy import special
from torch import Tensor

from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import FOUND, NOT_FOUND, UNTESTED, q_values

_MOST_PAIRED = 1000


def shuffled_errors(predicted: Tensor, targets: Tensor) -> Tensor:
    """Every prediction less every target. Of many problems, a random thousand are paired."""
    rows = torch.randperm(len(predicted), generator=torch.Generator().manual_seed(0))[:_MOST_PAIRED]
    return predicted[rows, None] - targets[rows]


def against_shuffling(predicted: Tensor, targets: Tensor, holds: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """How often something `holds` of the error when predictions are `shuffled` among the problems, and a p-value.

    One in `modulus` is no fair baseline: where all answers are even, so is a model that always says 2.
    """
    if not len(predicted):
        return {"shuffled": math.nan, "p_value": math.nan}
    shuffled = float(holds(shuffled_errors(predicted, targets)).double().mean())
    hits = int(holds(predicted - targets).sum())
    return {"shuffled": shuffled, "p_value": float(special.bdtrc(hits - 1, len(predicted), shuffled))}


def with_verdicts(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """The table of some tests, with the `q_value` and the `verdict` that follow from their p-values."""
    q = q_values([row["p_value"] for row in rows])
    verdicts = [UNTESTED if math.isnan(own) else FOUND if own <= LEVEL else NOT_FOUND for own in q]
    return pd.DataFrame(rows).assign(q_value=q, verdict=verdicts)


def multiple_of(modulus: int) -> Callable[[Tensor], Tensor]:
    return lambda error: error % modulus == 0
