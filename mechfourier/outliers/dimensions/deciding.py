"""The rule that makes a dimension an outlier, not one, or undecided; and more data for the cases that are close."""

import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.stats import Estimate, ratio_interval
from mechfourier.engine.samples import Samples
from mechfourier.evaluation.evidence import Evidence
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES

OUTLIER, NOT_ONE, UNDECIDED = "outlier", "not one", "undecided"
CLEARLY = 5
"""An outlier does at least this many times the random dimensions' root-mean-square damage."""


@dataclass(frozen=True)
class Rises:
    """What one removal adds to each piece's total loss, over `count` units."""

    total: Float[Tensor, " piece"]
    count: Float[Tensor, " piece"]

    @classmethod
    def of(cls, evidence: Evidence, name: Hashable) -> "Rises":
        scores = evidence.scores[name]
        return cls(scores.loss - evidence.intact.loss, scores.count)

    def joined(self, more: "Rises") -> "Rises":
        return Rises(torch.cat([self.total, more.total]), torch.cat([self.count, more.count]))

    @property
    def damage(self) -> Estimate:
        return ratio_interval(self.total, self.count)


@dataclass(frozen=True)
class Rule:
    """From the least damage that counts, and the root-mean-square damage of random dimensions."""

    floor: float
    chance: float

    @property
    def threshold(self) -> float:
        return max(self.floor, CLEARLY * self.chance)

    def verdict(self, rises: Rises) -> str:
        damage, low, high = rises.damage
        if damage >= self.threshold and low > self.chance:
            return OUTLIER
        return UNDECIDED if high > self.threshold else NOT_ONE

    def is_close(self, rises: Rises) -> bool:
        """Whether the interval holds the threshold, so that another sample could well give another verdict."""
        _, low, high = rises.damage
        return low < self.threshold < high


def further_samples(first: Samples, wider: Samples, most: int) -> Iterator[Samples]:
    """Pieces of `wider` that `first` lacks, in lots that each double the pieces used, up to `most` in all."""
    used = set(_identities(first))
    fresh = [row for row, identity in enumerate(_identities(wider)) if identity not in used]
    random.Random(first.seed).shuffle(fresh)
    fresh, size = fresh[: most - len(first)], len(first)
    while len(fresh) >= FEWEST_EXAMPLES:
        yield wider.take(sorted(fresh[:size]))
        fresh, size = fresh[size:], 2 * size


def _identities(samples: Samples) -> list[Hashable]:
    if samples.pieces:
        return [(piece.example, piece.ids.tobytes()) for piece in samples.pieces]
    return list(samples.origin)


def settle(
    rises: dict[int, Rises],
    rule: Rule,
    more_data: Iterator[Samples],
    remove: Callable[[Samples, list[int]], Evidence],
) -> dict[int, Rises]:
    """Remove the close cases on more and more data, until none is close or the data ends."""
    rises = dict(rises)
    while close := [dim for dim, own in rises.items() if rule.is_close(own)]:
        if (lot := next(more_data, None)) is None:
            break
        evidence = remove(lot, close)
        for dim in close:
            rises[dim] = rises[dim].joined(Rises.of(evidence, dim))
    return rises
