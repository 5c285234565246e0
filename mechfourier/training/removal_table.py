"""What `finetune_and_remove` returns, and how its runs become one table."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.reading import ANY_OTHER
from mechfourier.core.result import Result
from mechfourier.core.stats import proportion_interval
from mechfourier.core.verdicts import VERDICT_COLUMNS, Contest, judged, untested
from mechfourier.outliers.dimensions.trials import removal_verdicts
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.training.task_runs import ROW_KEYS

_CHANGES = ["change", "change_low", "change_high", "damage", "damage_low", "damage_high"]
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RemovalTable(Result):
    """The mean `score` and its `spread` (a standard deviation) over seeds, by task, split, metric and `removed`.

    `layer` is empty where the removal is from all layers. `score_low` and `score_high` are, for accuracy, the
    interval that the split's size allows. `change` is the change in accuracy and `damage` the rise in loss, each with
    the mean of the seeds' paired intervals. The row for all the dimensions has a `verdict`, as in a `Damage`.

    Attributes:
        runs: The same for each seed.
        draws: For each seed, the `damage` of all the dimensions ("real") and of every draw of each `control`, on 64
            evenly spaced examples.
    """

    title = "Fine-tune, then remove"
    glossary: ClassVar = {
        "measure": ("label", "The task, split and metric. Scores are percentages, as mean ± spread over seeds."),
        "none": ("label", "The score of the intact model."),
        "together": ("label", "The score without all the dimensions."),
        "random": ("label", "The score without as many random dimensions."),
        ANY_OTHER: ("label", "The score with this removed."),
    }

    runs: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def _headline(self) -> pd.DataFrame:
        table = self.table[self.table["layer"].isna()]
        return table.assign(measure=table["task"] + " " + table["split"] + ", " + table["metric"])

    def summary(self) -> str:
        headline, sentences = self._headline(), []
        firsts = headline[headline["measure"] == headline.groupby("task")["measure"].transform("first")]
        for measure, rows in firsts.groupby("measure", sort=False):
            scores = ", ".join(f"{row.removed} {_percent(row.score)}" for row in rows.itertuples())
            sentences.append(f"{measure}: {scores}.")
        tested = firsts.dropna(subset="q_value")
        if len(tested):
            sentences.append(removal_verdicts(tested, [f"the removal in {task}" for task in tested["task"]]))
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The paper's table: percentages, as mean ± spread."""
        table = self._headline()
        cells = [_percent(row.score, row.spread) for row in table.itertuples()]
        wide = table.assign(cell=cells).pivot_table("cell", "measure", "removed", aggfunc="first", sort=False)
        return wide.rename_axis(columns=None).reset_index()

    def figure(self) -> Figure:
        labels = {"measure": "", "score": "score"}
        return charts.chart(
            "bar", self._headline(), "measure", "score", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        figures = [self.figure()]
        if self.table["layer"].notna().any():
            figures.append(self.layer_figure())
        if not self.draws.empty:
            means = _mean_draws(self.draws)
            means["row"] = means["task"] + " " + means["split"]
            real, title = means[means["control"] == "real"], "All the dimensions together, beside their controls"
            figures.append(beside_draws(real, means, "row", "damage", label="rise in loss", title=title))
        return figures

    def layer_figure(self) -> Figure:
        """The first metric with the removal in one layer at a time."""
        table = self.table.dropna(subset="layer").astype({"layer": int}).drop(columns=["score_low", "score_high"])
        if table.empty:
            raise InputError("This run did not remove by layer. Run it with by_layer=True.")
        table = table[table["metric"] == table.groupby("task")["metric"].transform("first")]
        table = table.assign(panel=table["task"] + " " + table["split"])
        return charts.chart(
            "line", table, "layer", "score", color="removed", facet="panel", title="Removal from one layer"
        )


def _percent(score: float, spread: float = np.nan) -> str:
    if pd.isna(score):
        return "undefined"  # A correlation, where every prediction is the same.
    if pd.isna(spread):
        return f"{100 * score:.1f}"
    return f"{100 * score:.1f} ± {100 * spread:.1f}"


def runs_table(rows: list[dict]) -> pd.DataFrame:
    """A run that version 0.1 finished has no paired changes, and keeps those columns empty."""
    runs = pd.DataFrame(rows, columns=[*ROW_KEYS, "seed", "examples", "score", *_CHANGES])
    return runs.astype({"layer": "Int64"} | dict.fromkeys(["score", *_CHANGES], float))


def over_seeds(runs: pd.DataFrame, draws: pd.DataFrame, tested: str) -> pd.DataFrame:
    """The table of a `RemovalTable`. `tested` names the row that the draws are the controls of."""
    groups = runs.groupby(ROW_KEYS, sort=False, dropna=False, as_index=False)
    table = groups.agg(
        score=("score", "mean"), spread=("score", "std"), seeds=("seed", "nunique"), examples=("examples", "first")
    )
    table[["score_low", "score_high"]] = np.nan
    for row in table[table["metric"] == "accuracy"].itertuples():
        interval = proportion_interval(round(row.score * row.examples), row.examples)
        table.loc[row.Index, ["score_low", "score_high"]] = interval
    # Over the same seeds as the score, or not at all.
    table[_CHANGES] = groups[_CHANGES].agg(lambda values: values.mean(skipna=False))[_CHANGES]
    table = table.assign(**untested())
    if draws.empty:
        return table
    is_tested, contests, rows = (table["removed"] == tested) & table["layer"].isna(), {}, dict[Any, pd.Series]()
    for (task, split), own in _mean_draws(draws).groupby(["task", "split"]):
        rows[task, split] = is_tested & (table["task"] == task) & (table["split"] == split)
        damage = {kind: values.tolist() for kind, values in own.groupby("control")["damage"]}
        low = table["damage_low"][rows[task, split]].iloc[0]
        contests[task, split] = Contest(damage.pop("real")[0], None if pd.isna(low) else low > 0, _ROUNDING, damage)
    for name, columns in judged(contests).items():
        table.loc[rows[name], VERDICT_COLUMNS] = [columns[column] for column in VERDICT_COLUMNS]
    return table


def _mean_draws(draws: pd.DataFrame) -> pd.DataFrame:
    """Each draw's mean over the seeds. A draw that some seed lacks is left out."""
    means = draws.groupby(["task", "split", "control", "draw"], sort=False, as_index=False).agg(
        damage=("damage", "mean"), seeds=("seed", "nunique")
    )
    return means[means["seeds"] == means.groupby(["task", "split"])["seeds"].transform("max")].drop(columns="seeds")
