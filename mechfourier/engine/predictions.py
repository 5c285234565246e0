"""What a model predicted for a batch, one row for each thing that is scored."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.losses import UNLABELLED, units


@dataclass(frozen=True)
class Predictions:
    """A unit is a problem's first answer token, a scored token of a text, or a labelled example.

    Attributes:
        logits: The output for each unit.
        targets: The right token, class or score of each. Without labels it is -1.
        owners: The row of the batch that each belongs to.
        rows: Its example's place in the user's data.
        positions: The place in that row from which it is predicted.
        intact: The intact model's output for each, where that was asked for.
    """

    logits: Float[Tensor, "unit width"]
    targets: Tensor
    owners: Int[Tensor, " unit"]
    rows: Int[Tensor, " unit"]
    positions: Int[Tensor, " unit"]
    intact: Tensor | None = None

    def take(self, chosen: list[int]) -> "Predictions":
        return replace(self, **{name: value[chosen] for name, value in vars(self).items() if value is not None})


def predictions_of(dataset: Dataset, batch: Any, output: Tensor, intact: Tensor | None = None) -> Predictions:
    if isinstance(dataset, ProblemSet):
        logits, owners = output, torch.arange(len(batch.rows))
        targets = torch.tensor([dataset.answer_ids[row][0] for row in batch.rows])
        positions = torch.tensor([len(dataset.rows[row]) - 1 for row in batch.rows])
    else:
        logits, owners = units(output, batch)
        owners, scored = owners.cpu(), batch.inputs.scored
        targets = torch.full_like(owners, -1) if dataset.objective in (*UNLABELLED, "CTC") else batch.targets
        positions = (
            torch.arange(len(owners)) % (len(owners) // len(output)) if scored is None else scored.nonzero()[:, 1]
        )
        intact = None if intact is None else units(intact, batch)[0]
    rows = torch.tensor([dataset.origin[row] for row in batch.rows])[owners]
    return Predictions(logits, targets.to(logits.device), owners, rows, positions, intact)
