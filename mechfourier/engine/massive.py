"""Which values of the residual stream are massive (Sun et al. 2024), and which tokens hold them."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.engine.batch import Batch
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.tally import Tally
from mechfourier.models.layout import Layout

SIZE, RATIO = 100.0, 1000.0


@dataclass(frozen=True)
class MassiveRule:
    """A value is massive above `size`, and above `ratio` times the median magnitude in its layer and sequence."""

    size: float = SIZE
    ratio: float = RATIO

    def __post_init__(self) -> None:
        check_at_least("size", self.size, 0)
        check_at_least("ratio", self.ratio, 10)  # Below this, ordinary values would fill the table.

    def limits(self, medians: Tensor) -> Tensor:
        return (self.ratio * medians).clamp(min=self.size)

    def values(self, stream: Float[Tensor, "layer pos d_model"]) -> Bool[Tensor, "layer pos d_model"]:
        """Which values of one sequence are massive."""
        return stream.abs() > self.limits(median_sizes(stream))[:, None, None]


def massive_tokens(stream: Float[Tensor, "layer pos d_model"]) -> Bool[Tensor, " pos"]:
    """The tokens of one sequence that hold a massive value in any layer, by the usual rule."""
    return MassiveRule().values(stream).any(2).any(0)


def median_sizes(stream: Float[Tensor, "layer pos d_model"]) -> Float[Tensor, " layer"]:
    return stream.abs().flatten(1).median(1).values


def streams(batch: Batch) -> list[Float[Tensor, "layer pos d_model"]]:
    """For each row of a batch that reads all positions, the residual after every block, without padding."""
    return _read(batch)[1]


def without_massive(batch: Batch) -> Layout:
    """The layout of a batch that reads all positions, with its massive tokens marked as padding."""
    layout, sequences = _read(batch)
    real = layout.select("all")
    is_massive = torch.zeros_like(real).masked_scatter(real, torch.cat([massive_tokens(own) for own in sequences]))
    return replace(layout, index=layout.index.masked_fill(is_massive, -1))


def massive_positions(dataset: Dataset) -> list[set[int]]:
    """For each row, the positions of its massive tokens."""

    def work(batch: Batch) -> Tally:
        return Tally(items={"rows": [set(massive_tokens(own).nonzero()[:, 0].tolist()) for own in streams(batch)]})

    return dataset.total(work, "Massive tokens", positions="all").items["rows"]


def _read(batch: Batch) -> tuple[Layout, list[Tensor]]:
    points = batch.backend.points(["resid"])
    reading = batch.run(points=points, logits=False)
    assert reading.layout is not None
    lengths = reading.layout.select("all").sum(1).tolist()
    return reading.layout, list(torch.stack([reading.states[point].cpu() for point in points]).split(lengths, dim=1))


def check_at_least(name: str, value: object, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise InputError(f"{name}={value!r} must be a number of at least {least:g}.")
