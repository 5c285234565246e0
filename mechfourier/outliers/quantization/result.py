"""What `quantization_damage` returns, and its verdict."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.result import Result
from mechfourier.core.verdicts import UNTESTED, verdict_sentences
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.quantization import layer_map, sparing_steps

UNREPAIRED = "no repair"
SPARED = "spare the chosen layers"
MOST_UNEVEN = "spare as many of the most uneven"
RANDOM_LAYERS = "as many random layers"
_WEIGHTS_ALONE = "inputs=None"
_SHOWN_LAYERS = 10


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class QuantizationDamage(Result):
    """One row for each linear `module`: its `unevenness`, its share of the `screen`, and whether it is `spared`.

    The top layers also have their `damage`, the rise in loss with that layer alone rounded, and its `share` of the rise
    with all of them rounded. These come from the data that the layers were chosen on.

    Attributes:
        spared: The layers to keep in full precision, in the order chosen, by their Hugging Face module names. Pass it
            as `keep=` to `mf.quantized`, or as a quantiser's ignore list.
        repairs: On held-out data, each `repair` with its `loss`, its `damage` and the share of that `removed`. The
            first row is no repair.
        steps: The search: the `loss` and `damage` as each `module` joins the list, on the data that chose it.
        draws: The held-out loss when as many random layers are spared, after that of the list on the same examples.
        loss: The held-out loss in full precision.
        budget: The held-out damage that counts as repaired.
        p_value: How often as many random layers do as well as the list. NaN if there is no list.
        verdict: Whether the list beats them: "found", "not found", "undecided" or "untested".
    """

    title = "Quantisation damage"
    glossary: ClassVar = {
        "module": ("label", "The linear layer, by its Hugging Face name."),
        "damage": ("change", "The rise in loss with this layer alone rounded. Only the top layers are measured."),
        "share": ("share", "That rise over the rise with every layer rounded. The shares need not add up to one."),
        "screen": ("share", "The layer's part of the damage, as one backward pass estimates it."),
        "unevenness": ("ratio", "Its widest input channel over the median one."),
        "spared": ("verdict", "Whether it is on the list of layers to keep in full precision."),
    }

    spared: list[str]
    repairs: pd.DataFrame
    steps: pd.DataFrame
    draws: pd.DataFrame
    loss: float
    budget: float
    p_value: float
    verdict: str = UNTESTED

    def summary(self) -> str:
        unrepaired = self.repairs.iloc[0]
        cost = (
            f"With {self.provenance['scheme']}, the held-out loss goes from {self.loss:.4g} to "
            f"{unrepaired['loss']:.4g}, a change of {_with_interval(unrepaired)}."
        )
        if unrepaired["damage"] <= self.budget:
            if unrepaired["damage_high"] <= self.budget:
                return f"No repair is needed. {cost} That is within the budget of {self.budget:.2g}."
            return (
                f"No repair seems needed. {cost} That is within the budget of {self.budget:.2g}, "
                "but it would take more data to be sure."
            )
        if unrepaired["damage_low"] <= 0:
            return f"It would take more data to tell whether a repair is needed. {cost}"
        sentences = [self._advice(), cost]
        if self.spared:
            sentences.append(self._about_the_list())
        other, worst = self._best_without_sparing(), self.overview().iloc[0]
        sentences.append(
            f"Of the repairs that spare no layer, {other['repair']} leaves least: {_with_interval(other)}."
        )
        sentences.append(f"The layer that costs most by itself is {worst['module']} ({worst['damage']:+.2g}).")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The ten layers that do most damage, and any others that are spared."""
        table = self.table.sort_values("damage", ascending=False, kind="stable", ignore_index=True)
        shown = table[(table.index < _SHOWN_LAYERS) | table["spared"]]
        return shown[["module", "damage", "damage_low", "damage_high", "share", "screen", "unevenness", "spared"]]

    def figure(self) -> Figure:
        title = f"What each repair leaves, with {self.provenance['scheme']}"
        figure = beside_draws(self.repairs, self.draws, "repair", "damage", label="rise in held-out loss", title=title)
        return figure.add_vline(self.budget, line={"dash": "dot", "width": 1}, annotation_text="budget")

    def figures(self) -> list[Figure]:
        """The repairs, where in the model the damage lies, and the search if there was one."""
        figures = [self.figure(), layer_map(self.table)]
        if self.spared:
            figures.append(sparing_steps(self.steps))
        return figures

    def _repair(self, name: str) -> pd.Series:
        return self.repairs[self.repairs["repair"] == name].iloc[0]

    def _best_without_sparing(self) -> pd.Series:
        others = self.repairs[~self.repairs["repair"].isin([UNREPAIRED, SPARED, MOST_UNEVEN, _WEIGHTS_ALONE])]
        return others.nsmallest(1, "damage").iloc[0]

    def _advice(self) -> str:
        """The repair that meets the budget and asks least of a quantiser."""
        if self.spared and self._repair(SPARED)["damage"] <= self.budget:
            weights = self.table["weights"][self.table["spared"]].sum() / self.table["weights"].sum()
            return (
                f"Keep {len(self.spared)} of the {len(self.table)} linear layers in full precision: "
                f"those in .spared, which hold {weights:.1%} of their weights."
            )
        within = self.repairs["repair"][self.repairs["damage"] <= self.budget].tolist()
        if (other := self._best_without_sparing()["repair"]) in within:
            return f"Quantise as {other} does in mf.quantized, which meets the budget where the chosen list does not."
        if MOST_UNEVEN in within:
            return f"Keep the {len(self.spared)} most uneven of the {len(self.table)} linear layers in full precision."
        if _WEIGHTS_ALONE in within:
            return "No one repair meets the budget: round the weights alone, combine repairs, or raise max_spared=."
        return "No one repair meets the budget: use more bits, combine repairs, or raise max_spared=."

    def _about_the_list(self) -> str:
        chosen, uneven = self._repair(SPARED), self._repair(MOST_UNEVEN)
        return (
            f"Sparing the {len(self.spared)} chosen removes {chosen['removed']:.0%} of that, and leaves "
            f"{_with_interval(chosen)} against a budget of {self.budget:.2g}. As many of the most uneven remove "
            f"{uneven['removed']:.0%}. {verdict_sentences({'sparing the chosen': self.verdict}, beats=RANDOM_LAYERS)}"
        )


def _with_interval(row: pd.Series) -> str:
    if pd.isna(row["damage_low"]):
        return f"{row['damage']:+.3g}"
    return f"{row['damage']:+.3g} ({row['damage_low']:+.2g} to {row['damage_high']:+.2g})"
