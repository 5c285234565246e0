"""The rule that makes a dimension an outlier, not one, or undecided; and the removals that it takes to apply it."""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.stats import Estimate, ratio_interval
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import Scores
from mechfourier.evaluation.evidence import Evidence, evenly_spaced
from mechfourier.interventions.controls import Draws
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, OF_TOKENS
from mechfourier.outliers.states import count_predictions

OUTLIER, NOT_ONE, UNDECIDED = "outlier", "not one", "undecided"
CLEARLY = 5
"""An outlier does at least this many times the controls' root-mean-square damage."""
FEWEST_PREDICTIONS = 40
_FEWEST_FIRST = 8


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

    def is_within(self, floor: float) -> bool:
        """Whether even the ends of the interval are changes too small to count."""
        _, low, high = self.damage
        return -floor < low and high < floor


@dataclass(frozen=True)
class Rule:
    """An outlier's damage reaches the `threshold`, and its interval lies above `chance`, which is what controls do."""

    threshold: float
    chance: float

    def verdict(self, rises: Rises) -> str:
        damage, low, high = rises.damage
        if damage >= self.threshold and low > self.chance:
            return OUTLIER
        return UNDECIDED if high > self.threshold else NOT_ONE

    def is_close(self, rises: Rises) -> bool:
        """Whether the interval holds the threshold, so that another sample could well give another verdict."""
        _, low, high = rises.damage
        return low < self.threshold < high


@dataclass
class Search:
    """Removes single dimensions, each on only as much data as its verdict needs.

    Attributes:
        remove: Scores some named groups of dimensions on some pieces.
        floor: The least damage that counts.
        is_squared: Damage is the square of a change. A change that is clearly larger then does `CLEARLY` squared times
            the damage, and less is reached by chance: the largest of many squares lies far above the others.
        rises: What each dimension has cost so far.
    """

    samples: Samples
    remove: Callable[[Samples, Mapping[Any, Sequence[int]]], Evidence]
    floor: float
    is_squared: bool
    rises: dict[int, Rises] = field(default_factory=dict)

    def begin(self, candidates: list[int], controls: list[int]) -> float:
        """Remove them all on a few pieces, and on the rest those that may matter. Returns the intact loss."""
        first, rest = self._parts
        intact = [self._measure(first, candidates + controls)]
        if len(rest):
            unclear = [dim for dim in candidates if not self.rises[dim].is_within(self.floor)]
            sets_threshold = self.rule(controls).threshold > self.floor
            intact.append(self._measure(rest, unclear + controls if sets_threshold else unclear))
        return float(sum(own.loss.sum() for own in intact) / sum(own.count.sum() for own in intact))

    def rule(self, controls: list[int]) -> Rule:
        chance = math.sqrt(fmean(self.rises[dim].damage[0] ** 2 for dim in controls))
        return Rule(max(self.floor, CLEARLY ** (1 + self.is_squared) * chance), chance)

    def in_use(self, ranked: list[int]) -> list[int]:
        """The fewest of the first dimensions beside which the rest are idle, if that is most of them. Otherwise all.

        Dimensions are idle if to lose them all together changes the loss by less than the floor.
        """

        def are_enough(count: int) -> bool:
            rest = Rises.of(self.remove(self._parts[0], {"rest": ranked[count:]}), "rest")
            return abs(rest.damage[0]) < self.floor

        half = len(ranked) // 2
        return ranked[: bisect_left(range(half), True, key=are_enough)] if are_enough(half) else ranked

    def ordinary(self, in_use: list[int], draws: Draws) -> list[int]:
        """Controls among the dimensions in use. The most damaging eighth, where outliers would be, are left out."""
        damage = {dim: self.rises[dim].damage[0] for dim in in_use if dim in self.rises}
        worst = sorted(damage, key=damage.__getitem__)[-max(1, len(in_use) // 8) :]
        controls = [dim for (dim,) in draws.subsets("in use", [dim for dim in in_use if dim not in worst], 1)]
        self._measure(self.samples, [dim for dim in controls if dim not in self.rises])
        return controls

    def settle(self, candidates: list[int], rule: Rule, more_data: Iterator[Samples]) -> None:
        """Remove the close cases on more and more data, until none is close or the data ends."""
        while (close := [dim for dim in candidates if rule.is_close(self.rises[dim])]) and (
            lot := next(more_data, None)
        ):
            self._measure(lot, close)

    @cached_property
    def _parts(self) -> tuple[Samples, Samples]:
        """A quarter of the pieces, or more, and the rest. Where a piece is one prediction, a few tell too little."""
        samples, size = self.samples, max(_FEWEST_FIRST, len(self.samples) // 4)
        first = evenly_spaced(len(samples), size)
        if (
            samples.objective not in OF_TOKENS
            or count_predictions(samples.take(first), FEWEST_PREDICTIONS) < FEWEST_PREDICTIONS
        ):
            first = list(range(len(samples)))
        return samples.take(first), samples.take(sorted(set(range(len(samples))) - set(first)))

    def _measure(self, pieces: Samples, dims: list[int]) -> Scores:
        evidence = self.remove(pieces, {dim: [dim] for dim in dims})
        for dim in dims:
            more = Rises.of(evidence, dim)
            self.rises[dim] = self.rises[dim].joined(more) if dim in self.rises else more
        return evidence.intact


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
