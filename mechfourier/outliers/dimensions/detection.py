"""Finding outlier dimensions: nominate by gradient, weight and size, then remove the nominees and measure."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Sites
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.engine.legacy import sweep
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.criteria import activation_criteria
from mechfourier.outliers.dimensions.screen import gradient_screen
from mechfourier.outliers.dimensions.weights import NormWeights, norm_weights
from mechfourier.outliers.dimensions.zeroing import random_dims, removal, removal_points
from mechfourier.plots import dimensions

CLEARLY = 5
"""An outlier does at least this many times the random dimensions' root-mean-square damage."""
_BY_WEIGHT, _BY_SIZE = 4, 3
_FEWEST_PREDICTIONS = 40


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Outliers(Result):
    """Every criterion for every dimension, the most damaging first.

    `damage` is the rise in loss without a dimension, measured for those whose `role` is "candidate" or "control".
    `screen` is its squared gradient over the median's. `both_rule` and `either_rule` are the weight rules;
    `emergent`, `massive` and `rogue_share` follow Dettmers et al., Sun et al., and Timkey and van Schijndel.

    Attributes:
        dims: The outliers, most damaging first. It may be empty.
        confirmed: False if there was no data, so that `dims` comes from the weight rules alone.
        together: The damage of the best candidates removed together, beside as many random dimensions.
        weights: The gains and biases.
    """

    title = "Outlier dimensions"

    dims: list[int]
    confirmed: bool
    together: pd.DataFrame
    weights: NormWeights

    def summary(self) -> str:
        if not self.confirmed:
            return f"Unconfirmed, from the weight rules alone: {self.dims or 'none'}."
        facts, top = self.provenance, self.table.iloc[0]
        setting = f"{facts['objective']} loss {facts['intact_loss']:.3g}, threshold +{facts['threshold']:.2g}"
        if not self.dims:
            return f"No outlier ({setting}). The most damaging dimension, {top.dim}, adds {top.damage:+.2g}."
        named = ", ".join(f"{row.dim} ({row.damage:+.2f})" for row in self.table.head(len(self.dims)).itertuples())
        return f"Outliers, with the rise in loss without each: {named} ({setting})."

    def overview(self) -> pd.DataFrame:
        """The dimensions that were candidates, or that a weight rule names."""
        named = self.table["both_rule"] | self.table["either_rule"]
        shown = self.table[
            named | self.table["massive"] | (self.table["role"] == "candidate") if self.confirmed else named
        ]
        return shown.drop(columns=["role", "both_layers", "either_layers"], errors="ignore")

    def figure(self) -> Figure:
        if not self.confirmed:
            return self.weights.figure()
        title = f"Rise in {self.provenance['objective']} loss when {self.provenance['model']} loses one dimension"
        return dimensions.damage_bars(self.table, self.provenance["threshold"], title=title)


def find_outliers(
    model: Any,
    data: Any = None,
    *,
    candidates: int = 12,
    floor: float = 0.1,
    sample: int | None = 32,
    max_tokens: int = 64,
    norms: Sites | None = None,
    sigma: float = 3.0,
    seed: int = 0,
) -> Outliers:
    """Find the few dimensions that a model cannot lose.

    A dimension is an outlier if removing it raises the loss by at least `floor` and by five times what random
    dimensions do, and if its interval lies above what they do.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Anything that `evaluate` takes but problems. Sixteen short paragraphs are enough. Without data, only
            the weight rules are applied.
        candidates: How many dimensions the gradient screen nominates, and how many random ones are the control.
        floor: The least damage that counts, in nats.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length.
        norms: As in `zero_dims`.
        sigma: The weight rules' threshold.
        seed: Fixes the sample, the masks and the controls.
    """
    check_count("candidates", candidates, 2)
    backend = backend_of(model)
    points, weights = removal_points(backend, norms=norms), norm_weights(model, sigma=sigma)
    by_weight = weights.overview()["dim"].tolist()
    if data is None:
        table = pd.concat([weights.overview(), weights.rules.drop(by_weight)], ignore_index=True)
        note = "No data was given, so nothing was removed: these are only candidates. Pass some data to test them."
        unconfirmed: Any = {
            "confirmed": False,
            "together": pd.DataFrame(),
            "provenance": weights.provenance,
            "notes": [note],
        }
        return Outliers(table=table, dims=by_weight, weights=weights, **unconfirmed)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed)
    _check_enough(samples)

    (screen, size), rng = gradient_screen(samples, points), random.Random(seed)
    ranked = screen.argsort(descending=True)[: min(candidates, backend.d_model // 3)].tolist()
    nominees = list(dict.fromkeys(ranked + by_weight[:_BY_WEIGHT] + size.topk(_BY_SIZE).indices.tolist()))
    controls = random_dims(backend, nominees, candidates, rng)
    groups = {"best two by gradient": ranked[:2], "best by weight": by_weight[:_BY_WEIGHT]}
    groups = {name: dims for name, dims in groups.items() if len(dims) > 1}
    groups |= {f"random {len(dims)}": random_dims(backend, nominees, len(dims), rng) for dims in groups.values()}
    singles = nominees + controls
    conditions = [removal(backend, dims, points) for dims in [*([dim] for dim in singles), *groups.values()]]
    losses, _ = sweep(samples, conditions, "Removing dimensions")
    rows = [losses.row(index) for index in range(1, len(conditions) + 1)]

    measured = pd.DataFrame(rows[: len(singles)], index=singles).drop(columns=["loss", "accuracy"])
    chance = float(measured.loc[controls, "damage"].pow(2).mean() ** 0.5)
    threshold = max(floor, CLEARLY * chance)
    measured["role"] = ["candidate"] * len(nominees) + ["control"] * len(controls)
    table = weights.rules[["dim"]].join(measured).assign(screen=(screen / screen.median()).numpy())
    table.insert(1, "outlier", (table["damage"] >= threshold) & (table["damage_low"] > chance))
    table = table.join(weights.rules.drop(columns="dim")).join(activation_criteria(samples))
    table = table.sort_values(["outlier", "damage", "screen"], ascending=False, ignore_index=True)
    together = [
        {"removed": name, "dims": dims, **row}
        for (name, dims), row in zip(groups.items(), rows[len(singles) :], strict=True)
    ]
    facts = {"intact_loss": losses.row(0)["loss"], "threshold": threshold, "floor": floor, "max_tokens": max_tokens}
    return Outliers(
        table=table,
        dims=table["dim"][table["outlier"]].tolist(),
        confirmed=True,
        together=pd.DataFrame(together),
        weights=weights,
        provenance=provenance(**samples.facts(), **facts, norms=list(dict.fromkeys(point.site for point in points))),
        notes=samples.notes + _doubts(table, threshold, ranked),
    )


def _check_enough(samples: Samples) -> None:
    if len(samples) < 4:
        raise InputError(
            f"There is too little data: {len(samples)} examples cannot tell damage from chance. "
            "Give at least 4; sixteen short paragraphs are enough."
        )
    if samples.objective in ("masked-LM", "next-token"):
        predictions = 0
        for row in range(len(samples)):
            if (predictions := predictions + int(samples.batch([row]).inputs.scored.sum())) >= _FEWEST_PREDICTIONS:  # type: ignore[union-attr]
                return
        raise InputError(
            f"There is too little text: it gives {predictions} predictions to score, and an answer needs "
            f"{_FEWEST_PREDICTIONS}. Sixteen short paragraphs are enough."
        )


def _doubts(table: pd.DataFrame, threshold: float, ranked: list[int]) -> list[str]:
    notes = []
    if unsure := table["dim"][~table["outlier"] & (table["damage"] >= threshold)].tolist():
        notes.append(f"{unsure} pass the threshold, but their intervals are too wide to tell. A larger sample= would.")
    if 3 * table["outlier"][table["dim"].isin(ranked)].sum() > 2 * len(ranked):
        notes.append("Most candidates are outliers, so there may be more. Raise candidates= to look further.")
    return notes
