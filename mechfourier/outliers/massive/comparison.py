"""Whether the massive dimensions are the outlier dimensions, and whether they track frequency in other tokens."""

from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.massive import MassiveRule
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import check_controls, listed, q_values
from mechfourier.data import Counts, count_tokens
from mechfourier.outliers.causes.frequency import count_table, frequency_correlation
from mechfourier.outliers.dimensions.damage import dim_damage
from mechfourier.outliers.dimensions.deciding import NOT_ONE, OUTLIER, UNDECIDED
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.massive.survey import MAX_TOKENS, survey
from mechfourier.plots import charts
from mechfourier.study import Study

_MOST_DIMS = 6
"""How many dimensions of each kind are compared."""
_AS_OUTLIER = {OUTLIER: "is an outlier", NOT_ONE: "is no outlier", UNDECIDED: "may be an outlier"}
_DAMAGE = ["damage", "damage_low", "damage_high"]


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
        massive, others = table[table["massive"]], table["dim"][(table["verdict"] == OUTLIER) & ~table["massive"]]
        sentences = [
            f"Massive dimension {row.dim} {_AS_OUTLIER[row.verdict]}: without it the loss changes by {row.damage:+.2f}."
            for row in massive.itertuples()
        ]
        sentences.append(f"Outliers that are not massive: {listed(others) or 'none'}.")
        if "pearson" in table:
            changes = (f"from {r.pearson:+.2f} to {r.pearson_without:+.2f} for {r.dim}" for r in massive.itertuples())
            tracks = table["dim"][table["massive"] & (pd.Series(q_values(table["p_value_without"].tolist())) <= LEVEL)]
            sentences.append(f"Leaving the massive tokens out takes the correlation with frequency {listed(changes)}.")
            shown = f"dimension {listed(tracks)} tracks" if len(tracks) else "no massive dimension is shown to track"
            sentences.append(f"In the other tokens, {shown} frequency more than random dimensions do.")
        return " ".join(sentences)

    def figure(self) -> Figure:
        table = self.table.assign(kind=self.table["massive"].map({True: "massive", False: "not massive"}))
        labels, title = {"dim": "dimension"}, "Removing one dimension from the norms"
        return charts.chart("bar", table, "dim", "damage", color="kind", labels=labels, barmode="relative", title=title)


def massive_dims(
    model: Any,
    data: Any,
    counts: Counts | None = None,
    *,
    outliers: Outliers | None = None,
    controls: int | None = None,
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
        controls: How many random dimensions the correlations are set against. By default, enough for a verdict.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length. By default, 64.
        seed: Fixes the sample, the masks and the controls.
    """
    parts = Study(model).parts
    check_controls(controls)
    parts.require_unfolded("Work on outlier dimensions")
    if parts.modality == "text" and max_tokens is None:
        max_tokens = MAX_TOKENS
    sampling: dict[str, Any] = {"sample": sample, "max_tokens": max_tokens, "seed": seed}
    study = Study(model, data, **sampling)
    data = study.data  # An iterator is used up.
    if counts is not None:
        count_table(parts, counts)
    elif parts.modality == "text":
        counts = count_tokens(model, getattr(data, "texts", data))
    if outliers is not None and not _is_measured_on(outliers, parts.name):
        raise InputError(f"outliers= takes what find_outliers gives for {parts.name} when it is given data.")
    if not (massive := survey(study, MassiveRule()).dims()):
        raise InputError(f"{parts.name} has no massive activation on this data, so there is nothing to compare.")
    outliers = outliers or find_outliers(model, data, **sampling)
    dims = list(dict.fromkeys(massive[:_MOST_DIMS] + outliers.dims[:_MOST_DIMS]))

    table = outliers.table.set_index("dim").loc[dims, ["verdict", *_DAMAGE]]
    table.insert(0, "massive", table.index.isin(massive))
    for dim in table.index[table["verdict"] == ""]:  # It was no candidate, so its damage is measured now.
        measured = dim_damage(model, data, dim, controls=0, **sampling).table.iloc[1]
        is_harmless = measured["damage_high"] < outliers.provenance["threshold"]
        table.loc[dim, ["verdict", *_DAMAGE]] = [NOT_ONE if is_harmless else UNDECIDED, *measured[_DAMAGE]]
    notes = study.notes
    if counts is not None:
        for suffix, skip in (("", False), ("_without", True)):
            found = frequency_correlation(model, data, dims, counts, controls=controls, skip_massive=skip, **sampling)
            table = table.join(found.overview().set_index("dim")[["layer", "pearson", "p_value"]].add_suffix(suffix))
            notes += found.notes
    facts = study.provenance(controls=controls)
    return MassiveDims(table=table.reset_index(), provenance=facts, notes=list(dict.fromkeys(notes)))


def _is_measured_on(outliers: object, model: str) -> bool:
    return isinstance(outliers, Outliers) and "verdict" in outliers.table and outliers.provenance["model"] == model
