"""The rule that makes a dimension an outlier, not one, or undecided; and the removals that it takes to apply it."""

import math
import random
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.stats import Estimate, after_looks, evenly_spaced, ratio_interval
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, Yardstick
from mechfourier.outliers.dimensions.zeroing import removal
from mechfourier.study import INTACT, Draws, Scores, Study

OUTLIER, NOT_ONE, UNDECIDED = "outlier", "not one", "undecided"
CLEARLY = 5
"""An outlier does at least this many times the controls' root-mean-square damage."""


@dataclass(frozen=True)
class Rises:
    """What one removal adds to each piece's total loss, over `count` units, after some `doublings` of the data."""

    total: Float[Tensor, " piece"]
    count: Float[Tensor, " piece"]
    doublings: float = 0

    def joined(self, more: "Rises") -> "Rises":
        return Rises(torch.cat([self.total, more.total]), torch.cat([self.count, more.count]), more.doublings)

    @property
    def damage(self) -> Estimate:
        return after_looks(ratio_interval(self.total, self.count), self.doublings)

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
    """Removes single dimensions at some points, each on only as much data as its verdict needs.

    Attributes:
        floor: The least damage that counts.
        glance: How many of the study's pieces can show that a dimension is harmless.
        rises: What each dimension has cost so far.
    """

    study: Study
    points: Sequence[Point]
    yardstick: Yardstick
    floor: float
    glance: int
    rises: dict[int, Rises] = field(default_factory=dict)

    def begin(self, candidates: list[int], controls: list[int]) -> float:
        """Remove them all on a few pieces, and on the rest those that may matter. Returns the intact loss."""
        intact = [self._measure(self.study.at_most(self.glance), candidates + controls)]
        if rest := sorted(set(range(len(self.study))) - set(evenly_spaced(len(self.study), self.glance))):
            unclear = [dim for dim in candidates if not self.rises[dim].is_within(self.floor)]
            sets_threshold = self.rule(controls).threshold > self.floor
            intact.append(self._measure(self.study.take(rest), unclear + controls if sets_threshold else unclear))
        return float(sum(own.loss.sum() for own in intact) / sum(own.count.sum() for own in intact))

    def rule(self, controls: list[int]) -> Rule:
        """A distance is the square of a change, and the largest of many squares lies far above the others by chance."""
        chance = math.sqrt(fmean(self.rises[dim].damage[0] ** 2 for dim in controls))
        times = CLEARLY**2 if self.study.objective == "distance" else CLEARLY
        return Rule(max(self.floor, times * chance), chance)

    def in_use(self, ranked: list[int]) -> list[int]:
        """The fewest of the first dimensions beside which the rest are idle, if that is most of them. Otherwise all.

        Dimensions are idle if to lose them all together clearly changes the loss by less than the floor.
        """

        def are_enough(count: int) -> bool:
            scores = self._remove(self.study.at_most(self.glance), {"rest": ranked[count:]})
            return Rises(scores["rest"].loss - scores[INTACT].loss, scores["rest"].count).is_within(self.floor)

        half = len(ranked) // 2
        return ranked[: bisect_left(range(half), True, key=are_enough)] if are_enough(half) else ranked

    def ordinary(self, in_use: list[int], draws: Draws) -> list[int]:
        """Controls among the dimensions in use. The most damaging eighth, where outliers would be, are left out."""
        damage = {dim: self.rises[dim].damage[0] for dim in in_use if dim in self.rises}
        worst = sorted(damage, key=damage.__getitem__)[-max(1, len(in_use) // 8) :]
        controls = [dim for (dim,) in draws.subsets("in use", [dim for dim in in_use if dim not in worst], 1)]
        self._measure(self.study, [dim for dim in controls if dim not in self.rises])
        return controls

    def settle(self, candidates: list[int], rule: Rule, more_data: Iterator[Study]) -> None:
        """Remove the close cases on more and more data, until none is close or the data ends."""
        pieces = len(self.study)
        while close := [dim for dim in candidates if rule.is_close(self.rises[dim])]:
            if (lot := next(more_data, None)) is None:
                return
            pieces += len(lot)
            self._measure(lot, close, doublings=math.log2(pieces / len(self.study)))

    def _remove(self, pieces: Study, groups: dict[Any, list[int]]) -> dict[Any, Scores]:
        conditions = {name: removal(dims, self.points) for name, dims in groups.items()}
        return self.yardstick.weigh(pieces, conditions, controls=0, label="Removing dimensions").scores

    def _measure(self, pieces: Study, dims: list[int], doublings: float = 0) -> Scores:
        scores = self._remove(pieces, {dim: [dim] for dim in dims})
        for dim in dims:
            more = Rises(scores[dim].loss - scores[INTACT].loss, scores[dim].count, doublings)
            self.rises[dim] = self.rises[dim].joined(more) if dim in self.rises else more
        return scores[INTACT]


def further_pieces(first: Study, wider: Study, most: int) -> Iterator[Study]:
    """Pieces of `wider` that `first` lacks, in lots that each double the pieces used, up to `most` in all."""
    used = set(_identities(first))
    fresh = [row for row, identity in enumerate(_identities(wider)) if identity not in used]
    random.Random(first.seed).shuffle(fresh)
    fresh, size = fresh[: most - len(first)], len(first)
    while len(fresh) >= FEWEST_EXAMPLES:
        yield wider.take(sorted(fresh[:size]))
        fresh, size = fresh[size:], 2 * size


def _identities(study: Study) -> list[Hashable]:
    if study.parts.modality != "text":
        return list(study.examples)
    return [(example, *ids) for example, ids in zip(study.examples, study.token_ids, strict=True)]
