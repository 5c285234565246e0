"""What predictions would score if they had nothing to do with their own problem's answer."""

import math
from collections.abc import Callable

import torch
from scipy import stats
from torch import Tensor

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
    return {"shuffled": shuffled, "p_value": float(stats.binom.sf(hits - 1, len(predicted), shuffled))}


def multiple_of(modulus: int) -> Callable[[Tensor], Tensor]:
    return lambda error: error % modulus == 0
