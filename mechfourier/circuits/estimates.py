"""Every unit's effect to first order, from one backward pass: (its value on the source − its own) · the gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.circuits.pairs import Pairs, span_name
from mechfourier.core.edit import UNIT_SITES, Point
from mechfourier.study import Batch, Tally

_MOST_VECTORS = 1024


@dataclass(frozen=True)
class Estimates:
    """What some pairs say before any patch.

    Attributes:
        totals: Each unit's estimated change of the gap, summed over the pairs, position after position.
        spreads: For each pair, the gap on its source less the gap on its problem. A whole patch would add this.
    """

    totals: Float[Tensor, " unit"]
    spreads: Float[Tensor, " pair"]

    def __add__(self, other: "Estimates") -> "Estimates":
        return Estimates(self.totals + other.totals, torch.cat([self.spreads, other.spreads]))

    def shares(self) -> Float[Tensor, " unit"]:
        return self.totals / self.spreads.sum()


def estimate(pairs: Pairs, points: tuple[Point, ...]) -> Estimates:
    """The sources' states are held for a few pairs at a time."""
    longest = sum(max(stop - start for start, stop in own) for own in pairs.problems.spans.values())
    size, every = max(1, _MOST_VECTORS // longest), range(len(pairs))
    first, *rest = (_of_few(pairs.take(every[start : start + size]), points) for start in every[::size])
    return sum(rest, first)


def _of_few(pairs: Pairs, points: tuple[Point, ...]) -> Estimates:
    where: dict[str, Any] = {"sites": points, "positions": list(map(span_name, pairs.positions)), "logits": True}

    def gaps(batch: Batch) -> dict[str, Tensor]:
        return {"gap": pairs.gap(batch.logits, batch.targets, batch.examples)}

    def on_sources(batch: Batch) -> Tally:
        parts = {position: batch.where(pairs.sources.at(position, batch)) for position in pairs.positions}
        items = {(position, point): own.by_row(own[point]) for position, own in parts.items() for point in points}
        return Tally(rows=gaps(batch), items=items)

    with pairs.sources.study.bare():  # As a patch reads them.
        theirs = pairs.sources.study.total(on_sources, **where, label="Reading the sources")

    def on_problems(batch: Batch) -> Tally:
        changes = []
        for position in pairs.positions:
            own = batch.where(pairs.problems.at(position, batch))
            for point in points:
                source = torch.cat([theirs.items[position, point][row] for row in batch.rows])
                changes.append(_by_unit(point, (source - own[point]) * own.gradient(*point)))
        return Tally({"totals": torch.cat(changes)}, rows=gaps(batch))

    ours = pairs.problems.study.total(on_problems, **where, gradient_of=pairs.gap, label="Estimating")
    return Estimates(ours.sums["totals"], (theirs.rows["gap"] - ours.rows["gap"]).double())


def _by_unit(point: Point, products: Tensor) -> Float[Tensor, " unit"]:
    """The sum over the vectors, and over all that one unit holds."""
    units = products.shape[1] if point.site in UNIT_SITES else 1
    return products.reshape(len(products), units, -1).sum((0, 2)).cpu()
