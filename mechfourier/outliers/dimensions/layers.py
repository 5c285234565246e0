"""In which layers some dimensions matter."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, Sites
from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import mean_of
from mechfourier.evaluation.evidence import Evidence, Trial
from mechfourier.interventions.controls import DRAWS, MAX_DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.damage import (
    DAMAGE_COLUMNS,
    TOO_LITTLE_TO_TEST,
    control_columns,
    damage_columns,
    without_ranges,
)
from mechfourier.outliers.dimensions.trials import RANDOM, Name, Removals, groups_of, scores_by_row
from mechfourier.outliers.dimensions.yardstick import Yardstick, can_be_tested
from mechfourier.outliers.dimensions.zeroing import by_layer, change_for, checked_dims, removal_points, sites_of
from mechfourier.outliers.findings import removal_verdicts
from mechfourier.outliers.states import sampled
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LayerDamage(Result):
    """`loss`, `accuracy` and `damage` with a removal in one `layer`. A final norm counts as the layer after the last.

    Attributes:
        tested: Each removal in the layer where it hurts most on one half of the data, scored on the other half, with
            the controls that `Damage` describes.
        draws: Every draw of those controls, each after its real removal on the same examples.
    """

    title = "Damage by layer"
    glossary: ClassVar = {
        **DAMAGE_COLUMNS,
        "layer": ("label", "The one layer that loses it. A final norm counts as the one after the last."),
    }

    tested: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        rows = self.overview()
        rows = rows[rows["removed"] != RANDOM]
        names = _row_names(rows).tolist()
        worst = ", ".join(f"{name} ({damage:+.2g})" for name, damage in zip(names, rows["damage"], strict=True))
        if self.tested.empty:
            return f"Most damage from one layer, with no test against controls: {worst}."
        opening = f"Most damage from one layer, chosen on half the data and scored on the rest: {worst}."
        return " ".join([opening, *removal_verdicts(names, rows, self.draws)])

    def overview(self) -> pd.DataFrame:
        """Each removal in the layer where it hurts most: as it was `tested`, if it was."""
        if self.tested.empty:
            return self.table.loc[self.table.groupby("removed", sort=False)["damage"].idxmax()]
        return without_ranges(self.tested)

    def figure(self) -> Figure:
        labels = {"damage": "rise in loss", "layer": "the one layer in which it is removed"}
        return charts.chart("line", self.table, "layer", "damage", color="removed", labels=labels, title=self.title)

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real, draws = (rows.assign(row=_row_names(rows)) for rows in (self.tested, self.draws))
        title = "The worst layers, on the half of the data that did not choose them"
        return [self.figure(), beside_draws(real, draws, "row", "damage", label="rise in loss", title=title)]


def _row_names(rows: pd.DataFrame) -> pd.Series:
    return rows["removed"] + " in layer " + rows["layer"].astype(str)


def layer_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    each: bool = True,
    method: str = "zero",
    norms: Sites | None = None,
    controls: int = 1,
    draws: int | None = None,
    pooling: str | None = "auto",
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> LayerDamage:
    """Remove dimensions in one layer at a time, and test each removal in its worst layer.

    That layer is chosen on every other piece of the data, and tested on the rest.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to remove.
        each: Whether to remove each dimension alone too, or only all together.
        method: How to remove them: "zero", "mean" or "clamp", as in `dim_damage`.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". The default is that
            of `zero_dims`.
        controls: How many draws of random dimensions the row "random" averages over, in every layer.
        draws: How many draws each control gets in a worst layer. By default 19, or none if `controls` is 0.
        pooling: How a model of text with no head pools its tokens into embeddings: "mean", "first", "last", "auto" or
            None, as in `find_outliers`.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    backend, in_every_layer = backend_of(model), Draws(controls, seed)
    if draws is None:
        draws = DRAWS if controls else 0
    check_count("draws", draws, 0, MAX_DRAWS)
    dims, points = checked_dims(backend, dims), removal_points(backend, norms=norms)
    yardstick, samples = Yardstick.of(backend, pooling), sampled(backend, data, sample, max_tokens, seed)
    change, groups = change_for(method, samples, points), groups_of(dims, each=each)
    layers = {
        layer: Removals(backend, dims, own, in_every_layer, change) for layer, own in by_layer(backend, points).items()
    }
    trials: dict[Name, Trial] = {}
    for layer, removals in layers.items():
        trials |= removals.rows(groups, tested=(), setting=layer)
    survey = yardstick.weigh(samples, trials, "Damage by layer")
    scores, order = scores_by_row(survey), [*groups, RANDOM]
    names = sorted(scores, key=lambda name: order.index(name.removed))
    table = pd.DataFrame([_labels(name) | damage_columns(mean_of(scores[name]), survey.intact) for name in names])

    tested, drawn, notes = pd.DataFrame(), pd.DataFrame(), list(samples.notes)
    held_out = samples.take(range(1, len(samples), 2))
    if draws and can_be_tested(held_out):
        in_worst_layer = {layer: replace(removals, draws=Draws(draws, seed)) for layer, removals in layers.items()}
        test = _test_worst_layers(yardstick, held_out, survey, groups, in_worst_layer)
        tested = pd.DataFrame(
            _labels(name) | damage_columns(own, test.intact) | control_columns(test, name)
            for name, own in test.scores.items()
        )
        drawn, notes = test.draws_table(_labels), notes + test.notes()
    elif draws:
        notes.append(TOO_LITTLE_TO_TEST)
    options = {
        "method": method,
        "norms": sites_of(points),
        "controls": controls,
        "draws": draws,
        "max_tokens": max_tokens,
    }
    made = provenance(**yardstick.facts(samples), dims=dims, **options, intact_loss=survey.intact.mean_loss)
    return LayerDamage(table=table, tested=tested, draws=drawn, provenance=made, notes=notes)


def _labels(name: Name) -> dict[str, Any]:
    return {"removed": name.removed, "layer": name.setting}


def _test_worst_layers(
    yardstick: Yardstick, held_out: Samples, survey: Evidence, groups: dict[str, list[int]], layers: dict[int, Removals]
) -> Evidence:
    """Choose each group's layer on the survey's even rows, and test it on the odd ones."""
    even_rows, trials = range(0, len(survey.intact.loss), 2), {}
    for removed, group in groups.items():
        losses = {layer: survey.scores[Name(removed, layer)].take(even_rows).mean_loss for layer in layers}
        worst = max(losses, key=losses.__getitem__)
        trials[Name(removed, worst)] = layers[worst].trial(group)
    return yardstick.weigh(held_out, trials, "The worst layers")
