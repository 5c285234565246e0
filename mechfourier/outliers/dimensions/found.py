"""What `find_outliers` returns."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.result import Result
from mechfourier.outliers.dimensions.criteria import CRITERIA
from mechfourier.outliers.dimensions.deciding import NOT_ONE, OUTLIER, UNDECIDED
from mechfourier.outliers.dimensions.weights import WEIGHT_RULES, NormWeights
from mechfourier.outliers.findings import judged
from mechfourier.plots import dimensions


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Outliers(Result):
    """Every criterion for every dimension, the most damaging first.

    `damage` is the rise in loss without a dimension, measured on some `pieces` of the data for those whose `role` is
    "candidate" or "control". A candidate's `verdict` is "outlier", "not one" or "undecided", and its `p_value` is its
    rank among the controls. `screen` is its squared gradient over the median's. `both_rule` and `either_rule` are the
    weight rules; `emergent`, `massive` and `rogue_share` follow Dettmers et al., Sun et al., and Timkey and van
    Schijndel.

    Attributes:
        dims: The outliers, most damaging first. It may be empty.
        confirmed: False if there was no data, so that `dims` comes from the weight rules alone.
        together: The damage of the best candidates removed together, beside one set of as many random dimensions.
            This is a hint and no verdict: `dim_damage` tests a set.
        weights: The gains and biases.
    """

    title = "Outlier dimensions"
    glossary: ClassVar = {
        **WEIGHT_RULES,
        **CRITERIA,
        "verdict": ("verdict", "Whether its damage passes the threshold, falls short of it, or could do either."),
        "damage": ("change", "The rise in loss without it."),
        "pieces": ("count", "On how many pieces of the data that was measured. Close cases get more."),
        "p_value": ("p_value", "How often a random dimension does as much. This alone makes no outlier."),
        "screen": ("ratio", "Its squared gradient over the median dimension's. This nominates the candidates."),
    }

    dims: list[int]
    confirmed: bool
    together: pd.DataFrame
    weights: NormWeights

    @property
    def undecided(self) -> list[int]:
        """The candidates that are not confirmed, but whose damage may still pass the threshold."""
        if not self.confirmed:
            return []
        return self.table["dim"][self._verdicts() == UNDECIDED].tolist()

    def _verdicts(self) -> pd.Series:
        if "verdict" in self.table:
            return self.table["verdict"]
        # Version 0.1 saved no verdicts, but all that decides them.
        is_open = self.table["damage_high"] > self.provenance["threshold"]
        cases = [self.table["role"] != "candidate", self.table["outlier"], is_open]
        return pd.Series(np.select(cases, ["", OUTLIER, UNDECIDED], NOT_ONE), index=self.table.index)

    def summary(self) -> str:
        if not self.confirmed:
            return f"Unconfirmed, from the weight rules alone: {self.dims or 'none'}."
        facts, verdicts = self.provenance, self._verdicts()
        setting = f"{facts['objective']} loss {facts['intact_loss']:.3g}, threshold +{facts['threshold']:.2g}"
        outliers, undecided, others = (self.table[verdicts == kind] for kind in (OUTLIER, UNDECIDED, NOT_ONE))
        if not outliers.empty:
            named = ", ".join(f"{row.dim} ({row.damage:+.2f})" for row in outliers.itertuples())
            sentences = [f"Outliers, with the rise in loss without each: {named} ({setting})."]
            if "p_value" in outliers:
                p_values = dict(zip(outliers["dim"].map(str), outliers["p_value"], strict=True))
                sentences.append(judged(p_values, int((self.table["role"] == "control").sum())))
        elif undecided.empty:
            sentences = [f"No outlier ({setting})."]
        else:
            sentences = [f"No outlier is confirmed ({setting})."]
        if not undecided.empty:
            rows = undecided.itertuples()
            named = ", ".join(f"{row.dim} ({row.damage_low:+.2g} to {row.damage_high:+.2g})" for row in rows)
            sentences.append(f"Undecided: {named}.")
        if not others.empty:
            top = others.iloc[0]
            sentences.append(f"Candidates that are no outliers: {len(others)}, led by {top.dim} ({top.damage:+.2g}).")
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
        table = self.table.assign(verdict=self._verdicts())
        return dimensions.damage_bars(table, self.provenance["threshold"], title=title)
