"""The removal of some dimensions as named conditions, each with the two controls that it has to beat."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mechfourier.core.edit import Condition, Point
from mechfourier.engine.scoring import Scores
from mechfourier.evaluation.evidence import Evidence, Trial
from mechfourier.interventions.controls import Draws, pushes
from mechfourier.models.backends import Backend
from mechfourier.outliers.dimensions.zeroing import Change, drawn_dims, removal, zeroed

TOGETHER, RANDOM = "together", "random"


class Name(NamedTuple):
    """A condition's name. The draws of the row "random" differ only in `draw`.

    Attributes:
        removed: A dimension, "together" or "random".
        setting: What else tells rows apart, such as the method or the layer.
    """

    removed: str
    setting: Hashable = None
    draw: int = 0


def groups_of(dims: list[int], *, each: bool = True) -> dict[str, list[int]]:
    """Each dimension alone, if `each`, and then all together. The last group always holds them all."""
    if len(dims) == 1:
        return {str(dims[0]): dims}
    alone = {str(dim): [dim] for dim in dims if each}
    return alone | {TOGETHER: dims}


@dataclass(frozen=True)
class Removals:
    """Builds the conditions in which some or all of `dims` undergo one change at some points."""

    backend: Backend
    dims: list[int]
    points: Sequence[Point]
    draws: Draws
    change: Change = zeroed
    _random: dict[int, list[Condition]] = field(default_factory=dict, init=False)

    def of(self, group: Sequence[int]) -> Condition:
        return removal(self.backend, group, self.points, self.change)

    def random(self, size: int) -> list[Condition]:
        """The draws of this many other dimensions. Groups of one size share them, so that they run only once."""
        if size not in self._random:
            self._random[size] = [self.of(group) for group in drawn_dims(self.backend, self.dims, size, self.draws)]
        return self._random[size]

    def trial(self, group: Sequence[int]) -> Trial:
        (edit,) = removal(self.backend, group, self.points, self.change)
        pushed: list[Condition] = [[push] for push in pushes(edit, self.draws)]
        controls = {"dims": self.random(len(group)), "push": pushed}
        return Trial([edit], {kind: own for kind, own in controls.items() if own})

    def rows(self, groups: dict[str, list[int]], tested: Sequence[str], setting: Hashable = None) -> dict[Name, Trial]:
        """A table's rows: the groups, of which those `tested` get controls, and then the draws of the row "random"."""
        trials = {}
        for removed, group in groups.items():
            trials[Name(removed, setting)] = self.trial(group) if removed in tested else Trial(self.of(group))
        for number, condition in enumerate(self.random(len(self.dims))):
            trials[Name(RANDOM, setting, number)] = Trial(condition)
        return trials

    def usual_rows(self, *, test_each: bool, setting: Hashable = None) -> dict[Name, Trial]:
        """Each dimension alone, all together, and the row "random"."""
        return self.rows(groups_of(self.dims), list(groups_of(self.dims, each=test_each)), setting)


def scores_by_row(evidence: Evidence) -> dict[Name, list[Scores]]:
    """The scores that each row of a table is the mean of: several for "random", and otherwise one."""
    rows: dict[Name, list[Scores]] = {}
    for name, scores in evidence.scores.items():
        rows.setdefault(name._replace(draw=0), []).append(scores)
    return rows
