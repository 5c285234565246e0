"""The removal of some dimensions as named conditions, each with the two controls that it has to beat."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from mechfourier.core.edit import Point
from mechfourier.core.verdicts import listed, verdict_sentences
from mechfourier.outliers.dimensions.zeroing import Change, drawn_dims, removal, zeroed
from mechfourier.plots.evidence import control_name
from mechfourier.study import Draws, Study, Trial

NONE, TOGETHER, RANDOM = "none", "together", "random"
"""What the column `removed` holds, where it is no single dimension."""


@dataclass(frozen=True, eq=False)
class Removals:
    """Builds the conditions in which some or all of `dims` undergo one change at some points."""

    study: Study
    dims: list[int]
    points: Sequence[Point]
    change: Change = zeroed

    def controls(self, group: Sequence[int], draws: Draws) -> dict[str, list[Any]]:
        """As many dimensions that are none of `dims`, and a random push of the same length."""
        return {"dims": self._random(len(group), draws), "push": draws.pushes(removal(group, self.points, self.change))}

    def rows(self, controls: int | None, *, each: bool = True, test_each: bool = True) -> dict[str, Trial]:
        """Each dimension alone, all of them together, and unless `controls` is 0 one random set of as many."""
        groups = {str(dim): [dim] for dim in self.dims if each} | {name_of_all(self.dims): self.dims}
        trials = {}
        for name, group in groups.items():
            is_tested = test_each or group is self.dims
            trials[name] = Trial(removal(group, self.points, self.change), is_tested and partial(self.controls, group))
        if controls != 0 and (random := self._random(len(self.dims), self.study.draws(1))):
            trials[RANDOM] = Trial(random[0], controls=False)
        return trials

    def _random(self, size: int, draws: Draws) -> list[Any]:
        """Groups of one size share their draws, so that those run only once."""
        groups = drawn_dims(self.study.parts, self.dims, size, draws)
        return draws.once((self, size), lambda: [removal(group, self.points, self.change) for group in groups])


def name_of_all(dims: list[int]) -> str:
    return TOGETHER if len(dims) > 1 else str(dims[0])


def spoken(removed: str) -> str:
    """What is removed, as a sentence names it."""
    return {TOGETHER: "them all", RANDOM: "as many random dimensions"}.get(removed, removed)


def removal_verdicts(rows: pd.DataFrame, names: Iterable[str] | None = None) -> str:
    """The verdicts on some rows of a table, in words. By default they are named by what is `removed`."""
    names = [f"removing {spoken(removed)}" for removed in rows["removed"]] if names is None else names
    return verdict_sentences(dict(zip(names, rows["verdict"], strict=True)), beats="random dimensions and pushes")


def control_means(draws: pd.DataFrame, column: str, opening: str, shown: str) -> str:
    """What the two controls of one removal give on average, as a sentence, or nothing if none was drawn."""
    if draws.empty:
        return ""
    means = draws[draws["control"] != "real"].groupby("control", sort=False)[column].mean()
    return f"{opening} {listed(f'{mean:{shown}} with {control_name(kind)}' for kind, mean in means.items())}. "
