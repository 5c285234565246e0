"""The tokens of a batch that hold a massive value."""


import torch
from torch import Tensor

from mechfourier.core.massive import massive_tokens
from mechfourier.engine.batch import Batch
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.tally import Tally
from mechfourier.models.layout import Layout


def massive_positions(dataset: Dataset) -> list[set[int]]:
    """For each row, the positions of its massive tokens."""

    def work(batch: Batch) -> Tally:
        return Tally(items={"rows": [set(massive_tokens(own).nonzero()[:, 0].tolist()) for own in _read(batch)[1]]})

    return dataset.total(work, "Massive tokens", positions="all").items["rows"]


def _read(batch: Batch) -> tuple[Layout, list[Tensor]]:
    points = batch.backend.points(["resid"])
    reading = batch.run(points=points, logits=False)
    assert reading.layout is not None
    lengths = reading.layout.select("all").sum(1).tolist()
    return reading.layout, list(torch.stack([reading.states[point].cpu() for point in points]).split(lengths, dim=1))
