"""Whether the massive dimensions are the outlier dimensions, and whether they track frequency in other tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.sources import as_data
from mechfourier.engine.massive import MassiveRule
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS, MAX_DRAWS
from mechfourier.models.backends import backend_of
from mechfourier.outliers.causes.frequency import count_table, frequency_correlation
from mechfourier.outliers.dimensions.damage import dim_damage
from mechfourier.outliers.dimensions.deciding import NOT_ONE, OUTLIER, UNDECIDED
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.massive.survey import survey
from mechfourier.outliers.states import sampled
from mechfourier.plots import charts

_MOST_DIMS = 6
"""How many dimensions of each kind are compared."""
_DAMAGE = ["damage", "damage_low", "damage_high"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MassiveDims(Result):
    """One row for each `dim` that is `massive` or an outlier: its `verdict`, and the `damage` of removing it.

    For text, `pearson` is its strongest correlation with token frequency, in `layer`, with a `p_value` among random
    dimensions. The columns that end in `_without` leave the massive tokens out.
    """

    title = "Massive and outlier dimensions"
    glossary: ClassVar = {
        "massive": ("label", "Whether the dimension holds a massive value."),
        "verdict": ("verdict", "Whether it is an outlier: one that the model cannot lose from its norms."),
        "layer": ("label", "Where its correlation with token frequency is strongest. Layer -1 is the embedding."),
        "pearson": ("change", "The correlation of its magnitude with the token's count there."),
        "p_value": ("p_value", "How often a random dimension correlates as strongly, in its own best layer."),
        "layer_without": ("label", "The strongest layer once the massive tokens are left out."),
        "pearson_without": ("change", "The correlation there, without those tokens."),
        "p_value_without": ("p_value", "How often a random dimension does as much without them."),
    }

    def summary(self) -> str:
        table = self.table
        massive, is_outlier = table[table["massive"]], table["verdict"] == OUTLIER
        verdicts = ", ".join(f"{row.dim} ({row.verdict}, {row.damage:+.2f})" for row in massive.itertuples())
        others = table["dim"][is_outlier & ~table["massive"]].tolist()
        sentences = [
            f"The massive dimensions as outliers, with the rise in loss without each: {verdicts}.",
            f"Outliers that are not massive: {others or 'none'}.",
        ]
        if "pearson" in table:
            rows = massive.itertuples()
            changes = ", ".join(f"{row.dim}: {row.pearson:+.2f} to {row.pearson_without:+.2f}" for row in rows)
            p_values = dict(zip(massive["dim"].map(str), massive["p_value_without"], strict=True))
            sentences.append(f"Leaving the massive tokens out takes the strongest r with frequency from {changes}.")
            sentences.append(verdict(p_values, beats="random dimensions"))
        return " ".join(sentences)

    def figure(self) -> Figure:
        table = self.table.assign(kind=self.table["massive"].map({True: "massive", False: "not massive"}))
        labels, title = {"dim": "dimension", "damage": "rise in loss"}, "Removing one dimension from the norms"
        return charts.chart("bar", table, "dim", "damage", color="kind", labels=labels, barmode="relative", title=title)


def massive_dims(
    model: Any,
    data: Any,
    counts: Counts | None = None,
    *,
    outliers: Outliers | None = None,
    controls: int = DRAWS,
    sample: int | None = 32,
    max_tokens: int | None = None,
    seed: int = 0,
) -> MassiveDims:
    """Set the six largest massive dimensions beside the six most damaging outliers of `find_outliers`.

    Args:
        model: A TransformerLens model with unfolded weights, which has a massive activation.
        data: Texts, labelled examples, images or audio.
        counts: For text, how often each token occurs, from `mf.count_tokens` or `mf.read_counts`. By default, the
            tokens of `data` are counted.
        outliers: What `find_outliers` gave for this model on this data, if you have it.
        controls: How many random dimensions the correlations are set against.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length. By default, 64.
        seed: Fixes the sample, the masks and the controls.
    """
    backend = backend_of(model)
    check_count("controls", controls, 0, MAX_DRAWS)
    backend.require_unfolded("Work on outlier dimensions")
    data, sampling = as_data(data, backend.modality), dict[str, Any](sample=sample, seed=seed)
    if backend.modality == "text":
        max_tokens = sampling["max_tokens"] = 64 if max_tokens is None else max_tokens
        counts = count_tokens(model, getattr(data, "texts", data)) if counts is None else counts
    if counts is not None:
        count_table(backend, counts)
    if outliers is not None and not _is_measured_on(outliers, backend.name):
        raise InputError(f"outliers= takes what find_outliers gives for {backend.name} when it is given data.")
    samples = sampled(backend, data, sample, max_tokens, seed)
    values = survey(samples, MassiveRule()).values
    if values.empty:
        raise InputError(f"{backend.name} has no massive activation on this data, so there is nothing to compare.")
    sizes = values["value"].abs().groupby(values["dim"]).max()
    outliers = outliers or find_outliers(model, data, **sampling)
    dims = list(dict.fromkeys(sizes.nlargest(_MOST_DIMS).index.tolist() + outliers.dims[:_MOST_DIMS]))

    table = outliers.table.set_index("dim").loc[dims, ["verdict", *_DAMAGE]]
    table.insert(0, "massive", table.index.isin(sizes.index))
    for dim in table.index[table["verdict"] == ""]:  # It was no candidate, so its damage is measured now.
        measured = dim_damage(model, data, dim, controls=0, **sampling).table.iloc[1]
        is_harmless = measured["damage_high"] < outliers.provenance["threshold"]
        table.loc[dim, ["verdict", *_DAMAGE]] = [NOT_ONE if is_harmless else UNDECIDED, *measured[_DAMAGE]]
    notes = list(samples.notes)
    if counts is not None:
        for suffix, skip in (("", False), ("_without", True)):
            found = frequency_correlation(model, data, dims, counts, controls=controls, skip_massive=skip, **sampling)
            table = table.join(_best_layers(found.overview()).add_suffix(suffix))
            notes += found.notes
    facts = provenance(**samples.facts(), controls=controls, max_tokens=max_tokens)
    return MassiveDims(table=table.reset_index(), provenance=facts, notes=list(dict.fromkeys(notes)))


def _is_measured_on(outliers: object, model: str) -> bool:
    return isinstance(outliers, Outliers) and "verdict" in outliers.table and outliers.provenance["model"] == model


def _best_layers(overview: pd.DataFrame) -> pd.DataFrame:
    return overview.set_index("dim")[["layer", "pearson", "p_value"]]
