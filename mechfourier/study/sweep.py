"""The result of a sweep, on which every analysis that scores conditions builds its own."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.verdicts import FOUND, UNTESTED, verdict_sentences
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws, control_name
from mechfourier.study.evidence import Evidence, Labels

_LEADING = 2


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep(Result):
    """One row for each `condition`, "intact" first: its `accuracy` and `loss`, their paired changes, and its `verdict`.

    `p_value` is the largest over the condition's controls, and `q_value` allows for the number of conditions. `control`
    names the hardest control. `control_loss` and `control_accuracy` are the mean of its `draws`, with their range.
    Draws are scored on a subset of the examples, so compare them with the rows "real" of the table of draws.

    Attributes:
        draws: Every draw of every control, each after its real condition on the same examples.
        examples: Each condition's measures on each example.
    """

    title = "Sweep"
    glossary: ClassVar = {
        "metric": ("number", "The mean of the metric that was asked for."),
        "metric_change": ("change", "Its change from the intact model, on the same data."),
        "control_metric": ("number", "The mean metric of the hardest control's draws."),
        "moved": ("share", "The share of answers that went where the steering sends them."),
        "moved_change": ("share", "Its change from the intact model, on the same data."),
        "control_moved": ("share", "The same share under the hardest control's draws."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    examples: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def of(cls, evidence: Evidence, labels: Labels = None, **more: Any) -> Self:
        """The result of this class that holds some evidence.

        Args:
            evidence: What `Study.weigh` returned.
            labels: The columns that name a condition, as in `Evidence.table`.
            **more: The class's own fields. Anything else is added to the provenance, and `notes` to the notes.
        """
        notes = list(dict.fromkeys([*more.pop("notes", ()), *evidence.notes]))
        own = {each.name: more.pop(each.name) for each in fields(cls) if each.name in more}
        tables = {name: getattr(evidence, name)(labels) for name in ("table", "draws", "examples")}
        return cls(**tables | own, provenance=provenance(**evidence.provenance | more), notes=notes)

    def assign(self, **columns: Any) -> Self:
        """The same result with more columns in its table.

        Args:
            **columns: Each column's values, one for each row, as `pandas.DataFrame.assign` takes them.
        """
        return replace(self, table=self.table.assign(**columns))

    def names(self, table: pd.DataFrame) -> list[str]:
        """What sentences and figures call each row's condition. A subclass with other labels overrides this.

        Args:
            table: Some rows of `table` or of `draws`.
        """
        return [str(condition) for condition in table["condition"]]

    def summary(self) -> str:
        """The size of the largest effects, what their controls do, and which conditions are findings."""
        intact, rest = self.table.iloc[0], self._named(self.table.iloc[1:])
        measure = self._measure()
        by_size = rest.loc[rest[_change(measure)].abs().sort_values(ascending=False).index]
        leading = by_size[by_size["verdict"] == FOUND].head(_LEADING)
        sentences = [
            _effect_sentence(intact, row, measure) for _, row in (leading if len(leading) else by_size[:1]).iterrows()
        ]
        return " ".join([*sentences, verdict_sentences(dict(zip(by_size["_name"], by_size["verdict"], strict=True)))])

    def overview(self) -> pd.DataFrame:
        """The table without any empty column, and of the draws only their mean in what they were judged by."""
        drawn = [name for name in self.table if name.startswith("control_") and name != f"control_{self._measure()}"]
        repeated = [name for name in self.table if name.startswith("accuracy_change")]
        hidden = [*drawn, *repeated, *(name for name in self.table if self.table[name].isna().all())]
        if (self.table["verdict"] == UNTESTED).all():
            hidden += ["control", "draws", "verdict"]
        return self.table.drop(columns=hidden, errors="ignore")

    def figure(self) -> Figure:
        """Each condition's effect in front of its controls' draws, or a heat map if all are named by two values."""
        value = _change(self._measure())
        names = self.table["condition"][1:].tolist() if "condition" in self.table else []
        if len(names) > 3 and all(isinstance(name, tuple) and len(name) == 2 for name in names):
            grid = pd.DataFrame(names, columns=["first", "second"]).assign(**{value: self.table[value][1:].to_numpy()})
            labels = {"first": "first part of the name", "second": "second part of the name", value: _label(value)}
            return charts.heatmaps(grid, "second", "first", value, signed=True, labels=labels, title=self.title)
        return self.beside_draws(value)

    def beside_draws(self, column: str, *, title: str | None = None) -> Figure:
        """Each condition's value of one column, in front of its controls' draws.

        Args:
            column: Such as "accuracy", "damage" or "metric_change".
            title: The figure's title. By default, the result's.
        """
        if column not in self.table or (len(self.draws) and column not in self.draws):
            raise InputError(f"column={column!r} is not a measure of this result. Give 'accuracy', 'loss' or 'damage'.")
        real, draws = self._named(self.table.iloc[1:]), self._named(self.draws)
        percent = column.startswith(("accuracy", "moved"))
        return beside_draws(
            real, draws, "_name", column, label=_label(column), title=title or self.title, percent=percent
        )

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(_name=self.names(table)) if len(table) else table

    def _measure(self) -> str:
        """What most conditions were judged by."""
        complete = (name for name in ("metric", "moved") if name in self.table and self.table[name][1:].notna().all())
        return next(complete, "loss")


def _change(measure: str) -> str:
    return "damage" if measure == "loss" else f"{measure}_change"


def _label(column: str) -> str:
    return {"damage": "rise in loss", "metric_change": "change in the metric"}.get(column, column.replace("_", " "))


def _effect_sentence(intact: pd.Series, row: pd.Series, measure: str) -> str:
    if measure == "loss" and abs(row["accuracy"] - intact["accuracy"]) >= 0.05:
        measure = "accuracy"
    shown = "{:.0%}".format if measure in ("accuracy", "moved") else "{:.3g}".format
    subject = {"moved": "the share of answers that follow"}.get(measure, f"the {measure}")
    before = row[measure] - row[_change(measure)]
    sentence = f"Under “{row['_name']}”, {subject} goes from {shown(before)} to {shown(row[measure])}."
    if math.isnan(control := row.get(f"control_{measure}", math.nan)):
        return sentence
    return f"{sentence} With {control_name(row['control'])}, it goes to {shown(control)}."
