"""One backward pass that ranks every dimension by how much the loss depends on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError
from mechfourier.outliers.dimensions.criteria import criteria_table, tally_criteria
from mechfourier.study import Batch, Study, Tally

_IN_SQUARED_UNITS = ("distance", "regression")
_WITHOUT_A_GRADIENT = ("distance", "divergence", "CTC")
_NOISE_ROWS, _STRIDE = 1021, 67


@dataclass(frozen=True)
class Screen:
    """What one pass over the data says of every dimension, before any is removed.

    Attributes:
        gradient: The loss's squared gradient at a gate on the dimension. Each piece has its own gates, shared by all
            the points, and the squares are averaged over pieces.
        size: Its largest mean share of a norm's squared output. This matters because the gradient is blind to a
            dimension that dominates: the next norm divides any change of it away.
        criteria: The related criteria.
        predictions: How many things are scored in all.
        variance: Where the loss is a squared error, the variance of what it is measured from, in the same units.
    """

    gradient: Float[Tensor, " d_model"]
    size: Float[Tensor, " d_model"]
    criteria: pd.DataFrame
    predictions: int
    variance: float | None


def gradient_screen(study: Study, points: Sequence[Point]) -> Screen:
    parts, objective = study.parts, study.objective
    is_squared = objective in _IN_SQUARED_UNITS

    def tally(batch: Batch) -> Tally:
        at_gates = reduce(add, ((batch[point] * batch.gradient(*point)).cpu().double() for point in points))
        tally = tally_criteria(batch)
        tally.sums["gradient"] = torch.stack([own.sum(0).square() for own in batch.by_row(at_gates)]).sum(0)
        tally.sums["shares"] = torch.stack([normalize(batch[point], dim=1).square().sum(0).cpu() for point in points])
        tally.sums["predictions"] = torch.tensor(len(batch.targets))
        if is_squared:
            # A squared error is measured from the scores that were given, or else from the intact output.
            targets = (batch.targets[:, None] if objective == "regression" else batch.logits).cpu().double()
            targets = normalize(targets, dim=1) if parts.head == "none" else targets
            tally.sums |= {"targets": targets.sum(0), "squared targets": targets.square().sum()}
        return tally

    loss = _against_noise(study) if objective in _WITHOUT_A_GRADIENT else "loss"
    sites = [*points, *parts.points(["resid"])]
    total = study.total(
        tally, sites=sites, positions="all", gradient_of=loss, logits=is_squared, label="Gradient screen"
    )
    sums, count, variance = total.sums, int(total.sums["predictions"]), None
    if not sums["gradient"].any():
        raise InputError(
            f"The gradient of {parts.name} is zero in every dimension, so it ranks none. Check the weights and any "
            "intervention that is active. In fp16, load the model with dtype='float32' or 'bfloat16'."
        )
    if is_squared:
        variance = max(float(sums["squared targets"] / count - (sums["targets"] / count).square().sum()), 0.0)
    size = normalize(sums["shares"], p=1, dim=1).amax(0)
    return Screen(sums["gradient"] / len(study), size, criteria_table(total), count, variance)


def _against_noise(study: Study) -> Callable[..., Tensor]:
    """A divergence has no gradient at the intact model, so a loss on random targets stands in for it."""

    def loss(output: Tensor, _targets: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        noise = torch.rand(_NOISE_ROWS, output.shape[1], generator=torch.Generator().manual_seed(study.seed))
        uniform = noise[(_STRIDE * rows + positions) % _NOISE_ROWS].to(output)  # The same in any batch.
        if study.objective != "distance":
            gumbel = -(-uniform.log()).log()  # Adding it samples from the model's own output.
            return cross_entropy(output, (output.detach() + gumbel).argmax(1), reduction="none")
        projection = (output * (uniform - 0.5).sign()).sum(1)
        return projection / output.detach().norm(dim=1) if study.parts.head == "none" else projection

    return loss
