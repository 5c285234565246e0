"""What `finetune_and_remove` returns, and how its runs become one table."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.reading import ANY_OTHER
from mechfourier.core.result import Result
from mechfourier.core.verdicts import FOUND, UNTESTED, VERDICT_COLUMNS, listed
from mechfourier.outliers.dimensions.trials import NONE, RANDOM, name_of_all, removal_verdicts, spoken
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws

_KEYS = ["task", "split", "metric", "removed", "layer"]
_MEANS = [name + end for name in ("score", "change", "damage") for end in ("", "_low", "_high")] + ["chance"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RemovalTable(Result):
    """The mean `score` and its `spread` (a standard deviation) over seeds, by task, split, metric and `removed`.

    `layer` is empty where the removal is from all layers. `change` is the change in the score and `damage` the rise in
    loss. Each interval is the mean of the seeds' own, and `chance` is the best score of one answer to everything. The
    `verdict` is that of the seed with the weakest evidence, and `found_in` counts the seeds in which it is "found".

    Attributes:
        runs: The same for each seed, with the columns of a `Sweep`.
        draws: Every draw of each `control`, after its real removal on the same examples.
        worst_layers: For each seed, each removal in the layer where it hurts most on one half of the examples, tested
            on the other half.
    """

    title = "Fine-tune, then remove"
    glossary: ClassVar = {
        "measure": ("label", "The task, split and metric. Scores are percentages, as mean ± spread over seeds."),
        "none": ("label", "The score of the intact model."),
        "together": ("label", "The score without all the dimensions."),
        "random": ("label", "The score without as many random dimensions."),
        "found": ("label", "The removals that beat both their controls in every seed."),
        ANY_OTHER: ("label", "The score with this removed."),
    }

    runs: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    worst_layers: pd.DataFrame = field(default_factory=pd.DataFrame)

    def _headline(self) -> pd.DataFrame:
        table = self.table[self.table["layer"].isna()]
        return table.assign(measure=table["task"] + " " + table["split"] + ", " + table["metric"])

    def summary(self) -> str:
        firsts = self._headline().drop_duplicates(["task", "removed"]).set_index("removed", drop=False)
        everything, sentences, learnt = name_of_all(self.provenance["dims"]), [], []
        for task, rows in firsts.groupby("task", sort=False):
            intact, scores = rows.loc[NONE], rows["score"].map(_percent)
            if pd.notna(intact["chance"]) and not intact["score_low"] > intact["chance"]:
                sentences.append(f"{task} was not learnt ({scores[NONE]}), so it says nothing about the removal.")
                continue
            random = f", and without {spoken(RANDOM)} {scores[RANDOM]}" if RANDOM in scores else ""
            sentences.append(
                f"{task} scores {scores[NONE]} ({intact['metric']}). "
                f"Without {spoken(everything)} it scores {scores[everything]}{random}."
            )
            learnt.append(task)
        if learnt:
            tested = firsts[firsts["task"].isin(learnt) & (firsts["removed"] == everything)]
            sentences.append(removal_verdicts(tested, [f"the removal in {task}" for task in learnt]))
            sentences += [
                f"In {row.task} it beats them in {row.found_in} of {row.seeds} seeds."
                for row in tested.query("0 < found_in < seeds").itertuples()
            ]
        if len(self.worst_layers):
            worst = self.worst_layers[self.worst_layers["verdict"] == FOUND].groupby("removed", sort=False)["layer"]
            layers = {name: sorted(set(map(int, own))) for name, own in worst}
            where = listed(f"{spoken(name)} in layer {' or '.join(map(str, own))}" for name, own in layers.items())
            sentences.append(f"In one layer alone, some run beats its controls for {where or 'no removal'}.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The paper's table: percentages, as mean ± spread."""
        table = self._headline()
        cells = [_percent(row.score, row.spread) for row in table.itertuples()]
        wide = table.assign(cell=cells).pivot_table("cell", "measure", "removed", aggfunc="first", sort=False)
        found = table[table["verdict"] == FOUND].groupby("measure")["removed"].agg(", ".join)
        wide["found"] = [found.get(measure, "") for measure in wide.index]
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
            draws = self.draws[self.draws["layer"].isna()]
            draws = draws[draws["removed"] == name_of_all(self.provenance["dims"])]
            draws = draws.assign(row=draws["task"] + " " + draws["split"] + ", seed " + draws["seed"].astype(str))
            real, title = draws[draws["control"] == "real"], "All the dimensions together, beside their controls"
            figures += [beside_draws(real, draws, "row", "damage", title=title)] if len(real) else []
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
        ).update_yaxes(tickformat=".0%")


def _percent(score: float, spread: float = np.nan) -> str:
    if pd.isna(score):
        return "undefined"  # A correlation, where every prediction is the same.
    if pd.isna(spread):
        return f"{100 * score:.1f}"
    return f"{100 * score:.1f} ± {100 * spread:.1f}"


def runs_table(rows: list[dict]) -> pd.DataFrame:
    """A run that an earlier version finished lacks some columns, which stay empty."""
    runs = pd.DataFrame(rows)
    runs = runs.reindex(columns=list(dict.fromkeys([*_KEYS, "seed", "examples", *_MEANS, *runs, *VERDICT_COLUMNS])))
    runs["verdict"] = [UNTESTED if pd.isna(verdict) else verdict for verdict in runs["verdict"]]
    return runs.astype({"layer": "Int64"} | dict.fromkeys(_MEANS, float))


def over_seeds(runs: pd.DataFrame) -> pd.DataFrame:
    """The table of a `RemovalTable`. A finding has to hold in every seed, which needs no further correction."""
    groups = runs.groupby(_KEYS, sort=False, dropna=False)
    table = groups.agg(
        score=("score", "mean"),
        spread=("score", "std"),
        seeds=("seed", "nunique"),
        examples=("examples", "first"),
        found_in=("verdict", lambda verdicts: (verdicts == FOUND).sum()),
    ).reset_index()
    table[_MEANS] = [own[_MEANS].mean(skipna=False) for _, own in groups]  # Over all the seeds, or not at all.
    weakest = [own["q_value"].fillna(np.inf).idxmax() for _, own in groups]
    return table.join(runs.loc[weakest, VERDICT_COLUMNS].reset_index(drop=True))


def with_scores(table: pd.DataFrame, scored: RemovalTable) -> pd.DataFrame:
    """Another table of the same removals, with the first split's first metric beside each."""
    first = scored.table.drop_duplicates("removed")
    return table.merge(first[["removed", "task", "metric", "score", "score_low", "score_high"]], on="removed")


def unlearnt(runs: pd.DataFrame) -> list[str]:
    """Says where a model has too little to lose for a removal to show anything."""
    intact = runs[runs["removed"] == NONE].dropna(subset="chance")
    return [
        f"On {row.task} {row.split} with seed {row.seed}, the intact {row.metric} of {_percent(row.score)} is not "
        f"clearly above the {_percent(row.chance)} of one answer to everything, so it has little to lose."
        for row in intact.query("~(score_low > chance)").drop_duplicates(["task", "split", "seed"]).itertuples()
    ]
