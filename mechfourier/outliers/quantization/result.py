"""What `quantization_damage` returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.verdicts import FOUND, UNTESTED, listed
from mechfourier.interventions import export
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.quantization import layer_map

MIX, RULE, RANDOM_RECIPES = "the recipe", "rule of thumb", "random recipes of that size"
PER_TOKEN, SMOOTHED, WEIGHTS_ALONE = "inputs='token'", "smooth=True", "inputs=None"
_REMEDIES = {
    PER_TOKEN: "Give each token's input its own scale",
    SMOOTHED: "Smooth the inputs first, as SmoothQuant does",
    WEIGHTS_ALONE: "Round the weights alone",
}
_SHOWN_LAYERS = 10


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class QuantizationDamage(Result):
    """One row for each linear `module`: its `format` in the recipe, its share of the `screen`, and its `unevenness`.

    The top layers also have their `damage` with that layer alone in the smallest format, its `share` of that with all
    of them, and their `role`. These come from the data that chose the recipe. `provenance["measure"]` says what damage
    is: for a language model or a classifier, the KL divergence from the full model.

    Attributes:
        recipe: For each layer, by the checkpoint's own name, its format or None for full precision. It is the one that
            is advised, or else the one that the search found. Pass it as `format=` to `mf.quantized`.
        spared: The layers that it gives more than the smallest format, the costliest first.
        advised: The repair that is advised. It is empty if the data supports none.
        repairs: On held-out data, each `repair` with its `mean_bits`, its `damage` and its `agreement` with the full
            model. The first row is the smallest format throughout.
        draws: The held-out damage of random recipes of the same size, after that of the recipe on the same examples.
        budget: The held-out damage that counts as repaired. NaN if a size was asked for.
        p_value: How often a random recipe does as well. NaN if the search raised no layer.
        verdict: Whether the recipe beats them: "found", "not found", "undecided" or "untested".
        channels: For each layer with a role, the input channels through which it plays that.
        cause: The held-out damage of the smallest format, and of the same with only those channels exact, beside the
            `control_damage` with as many random ones exact. It is empty if no layer has a role.
    """

    title = "Quantisation damage"
    glossary: ClassVar = {
        "module": ("label", "The linear layer, by the checkpoint's own name."),
        "format": ("label", "Its format in the recipe."),
        "damage": ("number", "The damage with this layer alone in the smallest format, measured as the summary says."),
        "share": ("share", "That over the damage with every layer in it. The shares need not add up to one."),
        "screen": ("share", "The layer's part of the damage, as one backward pass estimates it."),
        "unevenness": ("ratio", "Its widest input channel over the median one."),
        "role": ("label", "What it does to a dimension that holds a massive value, or to an outlier dimension."),
    }

    recipe: dict[str, str | None]
    spared: list[str]
    advised: str
    repairs: pd.DataFrame
    draws: pd.DataFrame
    budget: float
    p_value: float
    verdict: str = UNTESTED
    channels: dict[str, list[int]]
    cause: pd.DataFrame

    def summary(self) -> str:
        return " ".join(filter(None, [self.advice(), self.finding(), self._explanation()]))

    def advice(self) -> str:
        """What to do, in one sentence, or why the data does not say."""
        if not self.advised:
            return f"No advice: {self.provenance['withheld']}."
        counts, bits = self.table["format"].value_counts(), self._repair(self.advised)["mean_bits"]
        if self.advised in _REMEDIES:
            return f"{_REMEDIES[self.advised]} ({self.advised}), and leave every layer in {counts.index[0]}."
        if len(counts) > 1:
            shares = listed(f"{count} in {name}" for name, count in counts.items())
            return f"Of the {len(self.table)} linear layers, put {shares}, for {bits:.2f} bits a weight."
        is_needless = self.advised == self.repairs["repair"][0] and pd.notna(self.budget)
        return f"{'No repair is needed: put' if is_needless else 'Put'} every linear layer in {counts.index[0]}."

    def finding(self) -> str:
        """The held-out damage of what is advised, and of what it was set against."""
        measure, plain = self.provenance["measure"], self.repairs.iloc[0]
        row = self._repair(self.advised) if self.advised else plain
        setting = "With that" if self.advised else f"With {self.provenance['scheme']}"
        text = f"{setting}, the held-out {measure} is {_with_interval(row)}"
        if self.advised and pd.notna(self.budget):
            text += f", within the budget of {self.budget:.2g}"
        if pd.notna(row["agreement"]):
            text += f", and {1 - row['agreement']:.1%} of the {self.provenance['agreeing']} change"
        rivals = [] if row["repair"] == plain["repair"] else [f"{plain['repair']} gives {plain['damage']:.2g}"]
        if self.advised == MIX:
            if len(rules := self.repairs["damage"][self.repairs["repair"].str.startswith(RULE)]):
                rivals.append(f"the best {RULE} {rules.min():.2g}")
            if len(drawn := self.draws["damage"][self.draws["control"] != "real"]):
                doubt = "" if self.verdict == FOUND else ", which it is not shown to beat"
                rivals.append(f"{RANDOM_RECIPES} {drawn.mean():.2g}{doubt}")
        return f"{text}; {listed(rivals)}." if rivals else f"{text}."

    def export(self, tool: str | None = None) -> Any:
        """What a quantiser needs to make the recipe.

        Args:
            tool: "llama.cpp" gives a `llama-quantize` command, "compressed-tensors" a dictionary of `config_groups` and
                `ignore`, and "torchao" an `FqnToConfig`. By default, the tool whose formats these are.
        """
        if not self.recipe or self.provenance["tool"] is None:
            raise InputError("This result is of a rounding that no tool makes. Name formats=, and run it again.")
        if options := self.provenance["options"]:
            raise InputError(f"An export holds the layers' formats only, but this recipe was scored with {options}.")
        sizes = dict(zip(self.table["module"], self.table["weights"], strict=True))
        recipe = dict.fromkeys(self.provenance["keep"]) | self.recipe
        return export(tool or self.provenance["tool"], recipe, model_type=self.provenance["model_type"], sizes=sizes)

    def overview(self) -> pd.DataFrame:
        """The ten layers that do most damage."""
        table = self.table.sort_values(["damage", "screen"], ascending=False, ignore_index=True)[:_SHOWN_LAYERS]
        return table[
            ["module", "format", "damage", "damage_low", "damage_high", "share", "screen", "unevenness", "role"]
        ]

    def figure(self) -> Figure:
        names = {
            repair: repair if pd.isna(bits) else f"{repair}, {bits:.3g} bits"
            for repair, bits in zip(self.repairs["repair"], self.repairs["mean_bits"], strict=True)
        }
        repairs, draws = (table.replace({"repair": names}) for table in (self.repairs, self.draws))
        title, label = f"What each repair of {self.provenance['scheme']} leaves", self.provenance["measure"]
        figure = beside_draws(repairs, draws, "repair", "damage", label=f"held-out {label}", title=title)
        if pd.notna(self.budget):
            figure.add_vline(self.budget, line={"dash": "dot", "width": 1}, annotation_text="budget")
        return figure

    def figures(self) -> list[Figure]:
        """The repairs, and where in the model the damage lies."""
        return [self.figure(), layer_map(self.table)]

    def _repair(self, name: str) -> pd.Series:
        return self.repairs[self.repairs["repair"] == name].iloc[0]

    def _explanation(self) -> str:
        if self.cause.empty or self.cause["verdict"][1] != FOUND:
            return ""
        roles = [role.split(" ", 1) for role in self.table.sort_values("damage", ascending=False)["role"] if role]
        verbs, dims = (dict.fromkeys(words) for words in zip(*roles, strict=True))
        acts = listed(verb.removesuffix("s" * (len(roles) > 1)) for verb in verbs).replace(" and ", " or ")
        left = pd.Series([self.cause["damage"][1], self.cause["control_damage"][1]]) / self.cause["damage"][0]
        return (
            f"Of the costliest layers, {len(roles)} {acts} {listed(dims)}: keeping exact only the input channels that "
            f"do so ({sum(map(len, self.channels.values()))}) removes {1 - left[0]:.0%} of the damage, against "
            f"{max(1 - left[1], 0):.0%} for random ones."
        )


def _with_interval(row: pd.Series) -> str:
    if pd.isna(row["damage_low"]):
        return f"{row['damage']:.2g}"
    return f"{row['damage']:.2g} ({row['damage_low']:.2g} to {row['damage_high']:.2g})"
