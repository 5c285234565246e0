"""How training went."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import proportion_interval
from mechfourier.data.run_record import read_record
from mechfourier.models.hub import BUNDLED
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LearningCurves(Result):
    """Training loss, and loss and accuracy on 256 validation problems, by `run` and `step`.

    These count every token that is taught, so also the end token that follows answers of several tokens.

    Attributes:
        scores: What `mf.evaluate` gives each run's saved model on its whole validation and test splits.
    """

    title = "Training"
    glossary: ClassVar = {
        "run": ("label", "The training run."),
        "split": ("label", "The problems on which the final model was scored."),
    }

    scores: pd.DataFrame

    def summary(self) -> str:
        tests = self.scores[self.scores["split"] == "test"]
        listed = ", ".join(f"{row.run} {row.accuracy:.2%}" for row in tests.itertuples())
        return f"Test accuracy: {listed}."

    def overview(self) -> pd.DataFrame:
        return self.scores

    def figure(self) -> Figure:
        held_out = "test" if "test_accuracy" in self.table else "validation"  # A grokking run has only test pairs.
        names = {name: name.replace("_", " ") for name in (f"{held_out}_accuracy", f"{held_out}_loss")}
        table = self.table.reindex(columns=["run", "step", *names])
        # Runs that differ only in their seed share a colour.
        table["recipe"] = [re.sub(r"-seed-\d+$", "", run) for run in table["run"]]
        return over_training(table, names, "step", color="recipe", line_group="run", title=self.title)


def over_training(table: pd.DataFrame, panels: dict[str, str], x: str, **options: Any) -> Figure:
    """Lines along `x`, in a panel for each column that `panels` gives a heading."""
    long = charts.series(table, panels, "value")
    return charts.chart("line", long, x, "value", facet="series", shared_y=False, labels={"value": ""}, **options)


def learning_curves(*runs: PathLike) -> LearningCurves:
    """The curves and scores that finished runs of `mf.train` saved.

    Args:
        *runs: The folders of the runs. "gpt2-addition" names the bundled run. By default, the current folder.
    """
    curves, scores, settings = [], [], {}
    folders = [BUNDLED.get(str(run), Path(run).expanduser()) for run in runs or ["."]]
    distinct = len({folder.name for folder in folders}) == len(folders)
    for folder in folders:
        record = read_record(folder)
        name = folder.name if distinct else str(folder)
        if "scores" not in record:
            raise InputError(f"{folder} holds no finished training run. Run its command again to finish it.")
        settings[name] = record["settings"]
        curves += [{"run": name, **row} for row in record["curve"]]
        for split, score in record["scores"].items():
            low, high = proportion_interval(round(score["accuracy"] * score["problems"]), score["problems"])
            scores.append({"run": name, "split": split, **score, "accuracy_low": low, "accuracy_high": high})
    return LearningCurves(
        table=pd.DataFrame(curves), scores=pd.DataFrame(scores), provenance=provenance(settings=settings)
    )
