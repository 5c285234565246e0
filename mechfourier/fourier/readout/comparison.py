"""Several models, or the checkpoints of one run, under the same lens."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.result import Result, provenance
from mechfourier.core.verdicts import listed
from mechfourier.data import Problems
from mechfourier.fourier.readout.lens import fourier_lens
from mechfourier.plots import spectra
from mechfourier.study import Numbers, as_series

_MOST_PANELS = 4


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(Result):
    """For each `model`, `site` and component, the lens's row from the layer where its excess is largest.

    Attributes:
        scores: Each model's accuracy and peak periods, or without a tokenizer its key frequencies.
        peak_table: Each model's peaks, each where it is strongest.
    """

    title = "Comparison"

    scores: pd.DataFrame
    peak_table: pd.DataFrame

    def summary(self) -> str:
        scores = [f"{row.model} gets {row.accuracy:.1%}" for row in self.scores.itertuples()]
        return f"Of these problems, {listed(scores, len(scores))} right."

    def overview(self) -> pd.DataFrame:
        return self.scores

    def figure(self) -> Figure:
        names = {row.model: f"{row.model} ({row.accuracy:.0%} right)" for row in self.scores.itertuples()}
        table, peaks = (part.assign(model=part["model"].map(names)) for part in (self.table, self.peak_table))
        title = f"Each {spectra.axis_name(table)} in the layer where it is strongest"
        if len(names) > _MOST_PANELS and table.groupby("model").size().nunique() == 1:
            value = "magnitude" if "frequency" in table else "excess"
            return spectra.spectrum_map(table, peaks, value=value, title=title, rows="model")
        return spectra.spectrum_lines(table, peaks, panel="model", slider="site", title=title)


def compare(
    models: Any, problems: Problems, *, convention: str = "exact", numbers: Numbers = None, device: str | None = None
) -> Comparison:
    """The lens of several models in one figure.

    Args:
        models: A training run's folder, for its checkpoints; or a list of models, names and folders; or a mapping
            from labels to those. Whatever is not loaded yet is loaded one at a time.
        problems: What each model reads.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
        device: The device onto which the models that are not loaded yet go.
    """
    tables, peaks, scores, notes = [], [], [], []
    for entry in as_series(models):
        lens = entry.use(lambda model: fourier_lens(model, problems, convention=convention, numbers=numbers), device)
        strongest = lens.table.loc[lens.table.groupby(["site", "component"])["excess"].idxmax()]
        tables.append(strongest.assign(model=entry.label))
        peaks.append(lens.peaks().drop_duplicates(["site", "component"]).assign(model=entry.label))
        if lens.by_frequency:
            waves = {"key_frequencies": ", ".join(map(str, lens.overview()["frequency"]))}
        else:
            waves = {"peak_periods": ", ".join(f"{period:.4g}" for period in lens.overview()["period"])}
        scores.append({"model": entry.label, "accuracy": lens.accuracy, **waves})
        notes += lens.notes
    return Comparison(
        table=pd.concat(tables, ignore_index=True),
        scores=pd.DataFrame(scores),
        peak_table=pd.concat(peaks, ignore_index=True),
        provenance=provenance(model=[row["model"] for row in scores], examples=len(problems), convention=convention),
        notes=list(dict.fromkeys(notes)),
    )
