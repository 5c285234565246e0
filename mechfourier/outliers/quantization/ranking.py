"""Ranking linear layers by what their rounding costs, and choosing the few to spare."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from mechfourier.core.edit import Condition
from mechfourier.core.options import progress
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import INTACT, Scores, score
from mechfourier.models.backends.linear import LinearLayer
from mechfourier.outliers.quantization.calibration import Maxima, fitted, layer_maxima
from mechfourier.outliers.quantization.rewiring import rounding
from mechfourier.outliers.quantization.rounding import Rounder, Scheme, unevenness
from mechfourier.outliers.quantization.screen import screen

ORDERS = ("damage", "screen", "unevenness")
"""The columns that rank layers. None of them is best for every length of list."""


@dataclass(frozen=True)
class Calibrated:
    """A scheme fitted to a model's layers, which gives the conditions that round some of them."""

    scheme: Scheme
    layers: Sequence[LinearLayer]
    calibration: Dataset
    maxima: Maxima
    rounders: dict[str, Rounder]

    @classmethod
    def on(cls, calibration: Dataset, scheme: Scheme, layers: Sequence[LinearLayer]) -> "Calibrated":
        maxima = layer_maxima(calibration, layers)
        return cls(scheme, layers, calibration, maxima, fitted(scheme, layers, maxima, calibration))

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def with_scheme(self, scheme: Scheme) -> "Calibrated":
        return replace(self, scheme=scheme, rounders=fitted(scheme, self.layers, self.maxima, self.calibration))

    def only(self, name: str) -> Condition:
        return self._rounding([layer for layer in self.layers if layer.name == name], f"only {name}")

    def sparing(self, names: Collection[str] = ()) -> Condition:
        return self._rounding([layer for layer in self.layers if layer.name not in names], f"keeping {sorted(names)}")

    def _rounding(self, layers: Sequence[LinearLayer], which: str) -> Condition:
        return [rounding(self.calibration.backend, layers, self.rounders, f"{self.scheme}, {which}")]


def rank_layers(samples: Samples, calibrated: Calibrated, candidates: int | None) -> tuple[pd.DataFrame, Scores]:
    """A row for each layer, and the intact model's scores.

    Damage is measured for the first `candidates` by the screen, and for half as many by unevenness.
    """
    table = pd.DataFrame(
        {
            "module": layer.name,
            "layer": layer.layer,
            "weights": sum(weight.numel() for weight in layer.weights()),
            "unevenness": unevenness(calibrated.maxima[layer.name]),
        }
        for layer in calibrated.layers
    )
    screened = table["module"].map(screen(samples, calibrated.layers, calibrated.rounders))
    table["screen"] = screened / (screened.sum() or 1.0)
    measured = calibrated.names
    if candidates is not None:
        measured = [*ranked(table, "screen")[:candidates], *ranked(table, "unevenness")[: candidates // 2]]
    conditions = {INTACT: (), **{name: calibrated.only(name) for name in measured}}
    scores = score(samples, conditions, "Rounding layers one by one")
    intact = scores.pop(INTACT)
    damage = pd.DataFrame({"module": name, **own.damage_columns(intact)} for name, own in scores.items())
    return table.merge(damage, on="module", how="left"), intact


def ranked(table: pd.DataFrame, column: str) -> list[str]:
    """The layers that have a value in a column, largest first."""
    return table.dropna(subset=column).sort_values(column, ascending=False, kind="stable")["module"].tolist()


def loss_sparing(samples: Samples, calibrated: Calibrated, names: Collection[str]) -> float:
    return score(samples, {"rounded": calibrated.sparing(names)}, "Rounding")["rounded"].mean_loss


def spare_greedily(
    samples: Samples, calibrated: Calibrated, table: pd.DataFrame, *, start: float, goal: float, most: int
) -> dict[str, float]:
    """Layers in the order in which to spare them, each with the loss once it and those before it are spared.

    Each step tries the first layer that is left in each of the three orders, and takes the one that helps most.

    Args:
        samples: The data to choose on.
        calibrated: The rounding.
        table: The ranking of the layers.
        start: The loss with none spared.
        goal: The loss at which to stop.
        most: The number of layers at which to stop.
    """
    orders = [ranked(table, column) for column in ORDERS]
    steps: dict[str, float] = {}
    loss = start
    for _ in progress(range(most), "Choosing layers to spare"):
        heads = [next((name for name in order if name not in steps), None) for order in orders]
        if loss <= goal or not any(heads):
            break
        losses = {name: loss_sparing(samples, calibrated, [*steps, name]) for name in dict.fromkeys(heads) if name}
        best = min(losses, key=losses.__getitem__)
        steps[best] = loss = losses[best]
    # Where the goal was missed, the last steps may have gained nothing.
    losses_so_far = [start, *steps.values()]
    return dict(list(steps.items())[: losses_so_far.index(min(losses_so_far))])


def share_of(part: float | pd.Series, damage: float) -> float | pd.Series:
    """A share of the damage, which means nothing where there is none."""
    return part / damage if damage > 0 else part * math.nan
