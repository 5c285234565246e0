"""What a study found under some conditions. Every table of scores, controls and verdicts is made here."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.stats import Estimate, interval_columns, paired_rate_interval, ratio_columns, ratio_interval
from mechfourier.core.verdicts import FOUND, Contest, judged, untested
from mechfourier.engine.scoring import INTACT, Scores

Labels = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None
USUAL_MEASURES = ("accuracy", "loss")


def _labelled(labels: Labels, name: Any) -> Mapping[str, Any]:
    if callable(labels):
        return labels(name)
    labels = labels or {"condition": INTACT}
    return labels if name == INTACT else dict(zip(labels, name if len(labels) > 1 else [name], strict=True))


@dataclass(frozen=True)
class Evidence:
    """The scores of some conditions, the draws of their controls, and the verdicts. `Study.weigh` returns it.

    Attributes:
        scores: For "intact" and each condition, its `Scores` on every row.
        contests: For each condition that was tested, its effect beside those of its draws.
        provenance: What produced it.
        notes: Warnings to read before the numbers.
    """

    scores: dict[Any, Scores]
    contests: dict[Any, Contest]
    provenance: dict[str, Any]
    notes: list[str]
    _origin: list[int] = field(repr=False)
    _baselines: dict[Any, Scores] = field(repr=False)
    _measures: tuple[str, ...] = field(repr=False)
    _drawn: dict[Any, list[dict[str, Any]]] = field(repr=False)
    _effects: dict[Any, float] = field(repr=False)

    def table(self, labels: Labels = None) -> pd.DataFrame:
        """One row for "intact" and for each condition: the columns of a `Sweep`.

        Args:
            labels: The columns that name a condition, each with its value in the intact row, such as
                `{"site": "none", "layer": -1}` for names like `("mlp", 3)`. Or a function from a name to its columns.
                By default there is one, `condition`.
        """
        verdicts = judged(self.contests)
        rows = [
            {
                **_labelled(labels, name),
                **self._score_columns(name),
                **self._control_columns(name),
                **verdicts.get(name, untested()),
            }
            for name in self.scores
        ]
        return pd.DataFrame(rows)

    def draws(self, labels: Labels = None) -> pd.DataFrame:
        """Every draw of every control, after its condition on the same examples, whose `control` is "real".

        Args:
            labels: The columns that name a condition, as in `table`.
        """
        rows = [{**_labelled(labels, name), **row} for name, own in self._drawn.items() for row in own]
        return pd.DataFrame(
            rows, columns=None if rows else [*_labelled(labels, INTACT), "control", "draw", *USUAL_MEASURES, "damage"]
        )

    def examples(self, labels: Labels = None) -> pd.DataFrame:
        """Each condition's measures on each `example`, which is its place in the data.

        Args:
            labels: The columns that name a condition, as in `table`.
        """
        examples, owners = torch.tensor(self._origin).unique(return_inverse=True)

        def by_example(totals: Tensor, counts: Tensor) -> Tensor:
            return owners.bincount(totals.double()) / owners.bincount(counts.double())

        names = pd.DataFrame([dict(_labelled(labels, name)) for name in self.scores])
        table = names.loc[names.index.repeat(len(examples))].reset_index(drop=True)
        table["example"] = examples.repeat(len(names)).numpy()
        for measure in (*USUAL_MEASURES, *self._measures):
            table[measure] = torch.cat([by_example(*totals_of(own, measure)) for own in self.scores.values()]).numpy()
        return table

    def verdicts(self) -> dict[Hashable, str]:
        """Each tested condition's verdict: "found", "not found", "undecided" or "untested"."""
        return {name: columns["verdict"] for name, columns in judged(self.contests).items()}

    def found(self) -> list[Any]:
        """The conditions that are findings."""
        return [name for name, verdict in self.verdicts().items() if verdict == FOUND]

    def strongest(self) -> list[Any]:
        """The conditions, from the largest effect in the direction that was asked for to the smallest."""
        return sorted(
            self._effects, key=lambda name: math.inf if math.isnan(self._effects[name]) else -self._effects[name]
        )

    def _score_columns(self, name: Any) -> dict[str, float]:
        scores, baseline = self.scores[name], self._baselines[name]
        columns = scores.columns() | scores.change_columns(baseline)
        for measure in self._measures:
            columns |= ratio_columns(measure, *totals_of(scores, measure))
            columns |= interval_columns(f"{measure}_change", *change_in(measure, scores, baseline))
        return columns

    def _control_columns(self, name: Any) -> dict[str, Any]:
        hardest = self.contests[name].hardest() if name in self.contests else None
        drawn = [row for row in self._drawn.get(name, ()) if row["control"] == hardest]
        columns: dict[str, Any] = {"control": hardest or "", "draws": len(drawn)}
        for measure in (*USUAL_MEASURES, *self._measures):
            values, stem = [row[measure] for row in drawn] or [math.nan], f"control_{measure}"
            columns |= {stem: sum(values) / len(values), f"{stem}_min": min(values), f"{stem}_max": max(values)}
        return columns


def totals_of(scores: Scores, measure: str) -> tuple[Tensor, Tensor]:
    """Each row's total of a measure, and the count that it is a total over. A measure that it lacks is NaN."""
    if measure == "accuracy":
        return scores.hits, scores.trials
    if measure == "loss":
        return scores.loss, scores.count
    return scores.others.get(measure, torch.full_like(scores.loss, math.nan)).double(), scores.count


def mean_of(scores: Scores, measure: str) -> float:
    totals, counts = totals_of(scores, measure)
    return float(totals.sum() / counts.sum())


def change_in(measure: str, scores: Scores, baseline: Scores) -> Estimate:
    """The paired change, with its interval."""
    totals, counts = totals_of(scores, measure)
    interval = paired_rate_interval if measure == "accuracy" else ratio_interval
    return interval(totals - totals_of(baseline, measure)[0], counts)
