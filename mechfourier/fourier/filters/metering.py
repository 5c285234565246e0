"""How much of the vectors' length a filter removes, measured in the pass that scores it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Edit, Point
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Spelling
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.batch import Name
from mechfourier.engine.dataset import Measures, Observer
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.scoring import Scores
from mechfourier.models.backends import Backend


class MeteredProblems(ProblemSet):
    """Problems whose scores under the named edits can be given to `norm_removed`."""

    def __init__(self, backend: Backend, problems: Problems, numbers: Spelling, edits: Mapping[Any, Edit]) -> None:
        super().__init__(backend, problems, numbers)
        self._edits = edits

    def score(
        self, batch: PromptBatch, conditions: Mapping[Name, Condition], observe: Observer | None = None
    ) -> Iterator[tuple[Name, Measures]]:
        meters = {name: _Meter(self._edits[name]) for name in conditions if name in self._edits}
        metered = {**conditions, **{name: meter.condition() for name, meter in meters.items()}}
        for name, measures in super().score(batch, metered, observe):
            if name in meters:  # Only the total matters, so the batch's is shared out evenly among its rows.
                measures["squares"] = (meters[name].squares() / len(batch.rows)).expand(len(batch.rows), 2)
            yield name, measures


def norm_removed(scores: Scores) -> float:
    lost, met = scores["squares"].sum(0)
    return float((lost / met).sqrt())


class _Meter:
    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._squares: dict[Point, Tensor] = {}

    def condition(self) -> Condition:
        if self._edit.everywhere:  # Prompts share their earlier tokens, so only the last is each one's own.
            return [replace(self._edit, function=self._only_measured, positions="last"), self._edit]
        return [replace(self._edit, function=self._measured)]

    def squares(self) -> Tensor:
        """The squared norm that the edit removed, and the squared norm that it met."""
        return torch.stack([squares.cpu() for squares in self._squares.values()]).double().sum(0)

    def _measured(self, x: Tensor, point: Point) -> Tensor:
        new = self._edit.function(x, point)
        if point not in self._squares:  # The scoring pass, and not a decoding step.
            self._squares[point] = torch.stack([(x - new).norm(), x.to(new.dtype).norm()]).square()
        return new

    def _only_measured(self, x: Tensor, point: Point) -> Tensor:
        self._measured(x, point)
        return x
