"""A user's own measure of the logits, beside accuracy and loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset, Measures, Observer
from mechfourier.engine.losses import UNLABELLED, per_sample, units

Metric = Callable[[Tensor, Tensor], Tensor]


def metric_observer(dataset: Dataset, metric: Metric | None) -> Observer | None:
    """Observes each row's total of `metric(logits, targets)`, under the name "metric"."""
    if metric is None:
        return None
    if not callable(metric):
        raise InputError(f"metric={metric!r} must be a function of (logits, targets). Accuracy and loss come anyway.")
    if dataset.objective in (*UNLABELLED, "CTC"):
        raise InputError(f"metric= needs a target for each prediction, and the {dataset.objective} loss has none.")

    def observe(batch: Any, logits: Tensor) -> Measures:
        if isinstance(dataset, ProblemSet):
            return {"metric": _call(metric, logits, torch.tensor([dataset.answer_ids[row][0] for row in batch.rows]))}
        flat, owners = units(logits, batch)
        return {"metric": per_sample(_call(metric, flat, batch.targets), owners.cpu(), batch)}

    return observe


def _call(metric: Metric, logits: Tensor, targets: Tensor) -> Tensor:
    values = torch.as_tensor(metric(logits, targets.to(logits.device))).detach().cpu().double()
    if values.shape != (len(logits),):
        raise InputError(
            f"metric= must return one value for each row of its logits, but returned {list(values.shape)}."
        )
    return values
