"""A format for each linear layer: by the screen, by a rule of thumb, or at random. Nothing here runs a model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

Recipe = dict[str, str]
"""For each layer's name, that of its format."""

_VALUES = re.compile(r"\.(v|v_proj|v_lin|value|c_attn|\w*qkv\w*|query_key_value)$")
_TRIES = 3


@dataclass(frozen=True)
class Menu:
    """What a recipe is chosen from. Both tables have a row for each layer, in the model's order.

    Attributes:
        layers: Its block as `layer`, its number of `weights`, and the `group` of layers that must share its format.
        bits: For each format, from the smallest, the bits that the layer takes in all.
    """

    layers: pd.DataFrame
    bits: pd.DataFrame

    def mean_bits(self, recipe: Recipe) -> float:
        return float(sum(self.bits.at[name, own] for name, own in recipe.items()) / self.layers["weights"].sum())

    def greedy(self, scores: pd.DataFrame, mean_bits: float | None, most_layers: int | None) -> list[Recipe]:
        """From the smallest recipe upwards. Each takes the step that lowers the score most for each bit that it adds.

        Args:
            scores: Each layer's score in each format.
            mean_bits: No recipe is larger.
            most_layers: No recipe raises more layers.
        """
        bits, scores = self._by_group(self.bits), self._by_group(scores)
        sizes = self.layers["group"].value_counts()[bits.index].to_numpy()[:, None]
        is_smallest = bits.eq(bits.min(axis=1), axis=0)
        groups, start = range(len(bits)), scores.where(is_smallest).fillna(math.inf).to_numpy().argmin(1)
        room = math.inf if mean_bits is None else self._total(mean_bits)
        chosen, recipes = start.copy(), []
        while True:
            recipes.append(self._spread(dict(zip(bits.index, bits.columns[chosen], strict=True))))
            held, is_raised = bits.to_numpy()[groups, chosen, None], (chosen != start)[:, None]
            cost, gain = bits.to_numpy() - held, scores.to_numpy()[groups, chosen, None] - scores.to_numpy()
            is_open = (cost > 0) & (cost <= room - held.sum())
            if most_layers is not None:
                is_open &= is_raised | (sizes[is_raised].sum() + sizes <= most_layers)
            if (worth := is_open * gain / cost.clip(min=1)).max() <= 0:
                return recipes
            group, format = divmod(int(worth.argmax()), len(bits.columns))
            chosen[group] = format

    def rule_of_thumb(self, format: str, mean_bits: float) -> Recipe:
        """That format for the value projections and the MLPs' outputs, from both ends inwards, and then for others."""
        block, bits, smallest = self.layers["layer"], self._by_group(self.bits), self.bits.columns[0]
        is_favoured = self.layers.index.map(lambda name: bool(_VALUES.search(name))) | ~block.duplicated(keep="last")
        depth = (block.combine(block.max() - block, min) + len(block) * ~is_favoured).sort_values(kind="stable")
        room, chosen = self._total(mean_bits) - bits[smallest].sum(), {}
        for group in self.layers["group"][depth.index].unique():
            if (cost := bits.at[group, format] - bits.at[group, smallest]) <= room:
                room, chosen[group] = room - cost, format
        return self._spread(dict.fromkeys(bits.index, smallest) | chosen)

    def at_random(self, real: Recipe, count: int, seed: int) -> list[Recipe]:
        """Other recipes of that size, by random scores. Each is different, since a repeat would be no new evidence."""
        rng, drawn = np.random.default_rng(seed), [real]
        for _ in range(_TRIES * count):
            worth = self.layers["group"].map({group: rng.random(self.bits.shape[1]) for group in self.layers["group"]})
            scores = -(np.stack(worth) * self.bits.diff(axis=1).fillna(0)).cumsum(axis=1)
            if (recipe := self.greedy(scores, self.mean_bits(real), None)[-1]) not in drawn:
                drawn.append(recipe)
            if len(drawn) > count:
                break
        return drawn[1:]

    def _total(self, mean_bits: float) -> int:
        return round(mean_bits * self.layers["weights"].sum())

    def _by_group(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.groupby(self.layers["group"], sort=False).sum()

    def _spread(self, by_group: Mapping[str, str]) -> Recipe:
        return {name: by_group[group] for name, group in self.layers["group"].items()}
