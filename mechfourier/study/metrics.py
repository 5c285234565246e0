"""Measures of the logits beside accuracy and loss: the KL divergence, agreement, or a user's function."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from mechfourier.core.errors import InputError, check_choice
from mechfourier.engine.dataset import Dataset, Measures, Observer
from mechfourier.engine.logits import top_tokens
from mechfourier.engine.losses import UNLABELLED
from mechfourier.engine.predictions import Predictions, predictions_of
from mechfourier.engine.shortcuts import Plan
from mechfourier.models.forward import LazyLogits
from mechfourier.models.record import model_facts, suspended

Metric = str | Callable[..., Any]
_ON_REQUEST = ("rows", "intact", "positions")
_PROBED = 8


def kl(logits: Tensor, _targets: Tensor, intact: Tensor) -> Tensor:
    """KL(intact ‖ changed), in nats."""
    reference = intact.log_softmax(-1)
    terms = kl_div(logits.log_softmax(-1), reference, log_target=True, reduction="none")
    return terms.masked_fill_(reference.isneginf(), 0).sum(-1).clamp(min=0)


def agreement(logits: Tensor, _targets: Tensor, intact: Tensor) -> Tensor:
    return top_tokens(logits) == top_tokens(intact)


NAMED: dict[str, Callable[..., Tensor]] = {"kl": kl, "agreement": agreement}
HARM = {"kl": "rise", "agreement": "fall"}
"""Which way each of those moves when a model is harmed."""


class Measurer:
    """A function of (logits, targets), which is also given whichever of `rows`, `intact` and `positions` it names."""

    def __init__(self, metric: Metric) -> None:
        if isinstance(metric, str):
            check_choice("metric", metric, NAMED)
            metric = NAMED[metric]
        if not callable(metric):
            raise InputError(f"metric={metric!r} must be 'kl', 'agreement', or a function of (logits, targets).")
        self._function, self.asks_for = metric, _requests(metric)

    def __call__(self, seen: Predictions) -> Tensor:
        asked = {name: getattr(seen, name) for name in self.asks_for}
        values = torch.as_tensor(self._function(seen.logits, seen.targets, **asked))
        if values.shape[:1] != seen.logits.shape[:1]:
            raise InputError(
                f"metric= must return one value for each row of its logits, but returned {list(values.shape)}."
            )
        return values

    def checked(self, seen: Predictions, most_axes: int = 1) -> Tensor:
        """Its values, once it is known that each depends on its own row alone. Batches come in any order and size."""
        order = [*reversed(range(min(len(seen.rows), _PROBED))), 0, 0]
        try:
            values, again = self(seen), self(seen.take(order))
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            raise InputError(f"metric= failed on a batch of {len(seen.rows)} rows: {error}. {_BY_ITSELF}") from error
        if values.ndim > most_axes:
            raise InputError(f"metric= must return one value for each row, but returned {list(values.shape)}.")
        if not torch.allclose(again.double(), values[order].double(), rtol=1e-3, atol=1e-4, equal_nan=True):
            raise InputError(f"metric= gives other values when the rows come in another order. {_BY_ITSELF}")
        return values


_BY_ITSELF = (
    "It must treat each row by itself, since batches are sorted and split. To look something up for each example, take "
    "an argument `rows`, their places in your data. For the intact model's logits, take `intact`."
)


def _requests(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Built-in functions have no signature.
        return ()
    asked = tuple(name for name in list(signature.parameters)[2:] if name in _ON_REQUEST)
    try:
        signature.bind(None, None, **dict.fromkeys(asked))
    except TypeError as error:
        raise InputError(
            f"metric= takes (logits, targets), and may then ask for rows, intact or positions by name: {error}."
        ) from None
    return asked


def needs_intact(metric: Metric | None) -> bool:
    return metric is not None and "intact" in Measurer(metric).asks_for


def observer_of(
    dataset: Dataset, metric: Metric | None, observe: Mapping[str, Metric] | None = None, *, bare: bool = False
) -> Observer | None:
    """Observes each row's total of the metric, under the name "metric", and of each further function under its own.

    With `bare`, the intact model is the one with no hook at all, and not the model as it stands.
    """
    measurers = {name: Measurer(function) for name, function in (observe or {}).items()}
    if metric is not None:
        measurers["metric"] = Measurer(metric)
        _check_objective(dataset, metric)
    if not measurers:
        return None
    wants_intact = any("intact" in measurer.asks_for for measurer in measurers.values())
    unchecked = set() if metric is None or isinstance(metric, str) else {"metric"}
    kept: dict[tuple[int, ...], Tensor | LazyLogits] = {}

    def intact_of(batch: Any) -> Tensor:
        is_hooked = bare and bool(model_facts(dataset.backend)["active"])
        if batch.intact is not None and not is_hooked:
            return batch.intact[batch.units]
        with suspended(dataset.backend) if is_hooked else nullcontext():
            if (rows := tuple(batch.rows)) not in kept:
                kept.clear()
                kept[rows] = (dataset.batch(batch.rows, Plan(trims=True)) if is_hooked else batch).run().output
            return kept[rows][batch.units]

    def observed(batch: Any, output: Tensor) -> Measures:
        seen = predictions_of(dataset, batch, output, intact_of(batch) if wants_intact else None)
        measures: Measures = {}
        for name, measurer in measurers.items():
            values = (measurer.checked(seen) if name in unchecked else measurer(seen)).detach().cpu().double()
            measures[name] = values.new_zeros(len(batch.rows), *values.shape[1:]).index_add(0, seen.owners, values)
        unchecked.clear()
        return measures

    return observed


def _check_objective(dataset: Dataset, metric: Metric) -> None:
    objective = dataset.objective
    if isinstance(metric, str) and objective in ("distance", "regression", "CTC"):
        raise InputError(f"metric={metric!r} compares distributions over tokens or classes, and {objective} has none.")
    if objective == "CTC" or (objective in UNLABELLED and not needs_intact(metric)):
        raise InputError(
            f"metric= needs a target for each prediction, and the {objective} loss has none. "
            "Without labels, take the argument `intact`, and compare with that."
        )
