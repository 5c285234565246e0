"""What `find_outliers` returns."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.result import Result
from mechfourier.core.verdicts import listed
from mechfourier.outliers.dimensions.criteria import CRITERIA
from mechfourier.outliers.dimensions.deciding import NOT_ONE, OUTLIER, UNDECIDED
from mechfourier.outliers.dimensions.weights import WEIGHT_RULES, NormWeights
from mechfourier.plots import dimensions


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Outliers(Result):
    """Every criterion for every dimension, the most damaging first.

    `damage` is the rise in loss without a dimension, measured on some `pieces` of the data for those whose `role` is
    "candidate" or "control". A candidate's `verdict` is "outlier", "not one" or "undecided". `screen` is its squared
    gradient over the median's. `both_rule` and `either_rule` are the rules of `norm_weights`.

    Three more published criteria read the blocks' outputs. An `emergent` dimension has a magnitude of at least 6 in a
    quarter of the layers and at 6% of the positions (Dettmers et al. 2022). A `massive` one has a value above 100, and
    above 1,000 times the median of its sequence and layer (Sun et al. 2024). `rogue_share` is its largest share of the
    mean cosine between tokens, in the layers where that cosine is at least 0.05 (Timkey and van Schijndel 2021).

    Attributes:
        dims: The outliers, most damaging first. It may be empty.
        confirmed: False if there was no data, so that `dims` comes from the weight rules alone.
        weights: The gains and biases.
    """

    title = "Outlier dimensions"
    glossary: ClassVar = {
        **WEIGHT_RULES,
        **CRITERIA,
        "verdict": ("verdict", "Whether its damage passes the threshold, falls short of it, or could do either."),
        "damage": ("change", "The rise in loss without it."),
        "pieces": (
            "count",
            "On how many pieces of the data that was measured. Harmless ones get fewer, and close cases more.",
        ),
        "screen": ("ratio", "Its squared gradient over the median dimension's. This nominates the candidates."),
    }

    dims: list[int]
    confirmed: bool
    weights: NormWeights

    @property
    def undecided(self) -> list[int]:
        """The candidates that are not confirmed, but whose damage may still pass the threshold."""
        if not self.confirmed:
            return []
        return self.table["dim"][self.table["verdict"] == UNDECIDED].tolist()

    def summary(self) -> str:
        if not self.confirmed:
            return f"Unconfirmed, from the weight rules alone: {self.dims or 'none'}."
        facts = self.provenance
        outliers, undecided, others = (
            self.table[self.table["verdict"] == own] for own in (OUTLIER, UNDECIDED, NOT_ONE)
        )
        loss = f"The {facts['objective']} loss, which is {facts['intact_loss']:.3g} intact,"
        if outliers.empty:
            opening = "No outlier" if undecided.empty else "No outlier is confirmed"
            sentences = [f"{opening}. {loss} would have to rise by {facts['threshold']:.2g} without one dimension."]
        else:
            rises = listed(f"{row.damage:.2f} without {row.dim}" for row in outliers.itertuples())
            sentences = [f"Outliers: {self.dims}. {loss} rises by {rises}. It takes {facts['threshold']:.2g} to count."]
        if not undecided.empty:
            rows = undecided.itertuples()
            named = ", ".join(f"{row.dim} ({row.damage_low:+.2g} to {row.damage_high:+.2g})" for row in rows)
            sentences.append(f"Undecided: {named}.")
        if not others.empty:
            sentences.append(f"The {len(others)} harmless candidates add at most {others['damage'].max():.2g}.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The dimensions that were candidates, or that a rule names."""
        is_shown = self.table["both_rule"] | self.table["either_rule"]
        if self.confirmed:
            is_shown |= self.table["massive"] | (self.table["role"] == "candidate")
        return self.table[is_shown].drop(columns=["role", "both_layers", "either_layers"], errors="ignore")

    def figure(self) -> Figure:
        if not self.confirmed:
            return self.weights.figure()
        title = f"Rise in {self.provenance['objective']} loss when {self.provenance['model']} loses one dimension"
        return dimensions.damage_bars(self.table, self.provenance["threshold"], title=title)
