"""In which layers some dimensions matter."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, Sites
from mechfourier.core.result import Result, provenance
from mechfourier.core.verdicts import check_controls
from mechfourier.outliers.dimensions.damage import Damage
from mechfourier.outliers.dimensions.trials import NONE, RANDOM, Removals, removal_verdicts, spoken
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, Yardstick
from mechfourier.outliers.dimensions.zeroing import by_layer, change_for, checked_dims, removal_points, sites_of
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import INTACT, Study

_LABELS = {"removed": NONE, "layer": -1}
_SCORES = ["removed", "layer", "loss", "accuracy", "damage", "damage_low", "damage_high"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LayerDamage(Result):
    """`loss`, `accuracy` and `damage` with a removal in one `layer`. A final norm counts as the layer after the last.

    Attributes:
        tested: Each removal in the layer where it hurts most on one half of the data, scored on the other half, with
            the columns and the controls of a `Damage`.
        draws: Every draw of those controls, each after its real removal on the same examples.
    """

    title = "Damage by layer"
    glossary: ClassVar = {
        **Damage.glossary,
        "layer": ("label", "The one layer that loses it. A final norm counts as the one after the last."),
    }

    tested: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        rows = self.overview().query(f"removed != '{RANDOM}'")
        opening = " ".join(
            f"Removing {spoken(row.removed)} costs most in layer {row.layer}, where the loss changes by "
            f"{row.damage:+.2g}."
            for row in rows.itertuples()
        )
        if self.tested.empty:
            return f"{opening} No controls were drawn."
        return f"{opening} Half the data chose the layers, and the rest scored them. {removal_verdicts(rows)}"

    def overview(self) -> pd.DataFrame:
        """Each removal in the layer where it hurts most: as it was `tested`, if it was."""
        if self.tested.empty:
            return self.table.loc[self.table.groupby("removed", sort=False)["damage"].idxmax()]
        return Damage(table=self.tested).overview()

    def figure(self) -> Figure:
        labels = {"layer": "the one layer in which it is removed"}
        return charts.chart("line", self.table, "layer", "damage", color="removed", labels=labels, title=self.title)

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real, draws = (
            rows.assign(row=rows["removed"] + " in layer " + rows["layer"].astype(str))
            for rows in (self.tested, self.draws)
        )
        title = "The worst layers, on the half of the data that did not choose them"
        return [self.figure(), beside_draws(real, draws, "row", "damage", title=title)]


def layer_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    each: bool = True,
    method: str = "zero",
    norms: Sites | None = None,
    controls: int | None = None,
    pooling: str | None = "auto",
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> LayerDamage:
    """Remove dimensions in one layer at a time, and test each removal in its worst layer.

    That layer is chosen on one half of the data, and tested on the rest.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to remove.
        each: Whether to remove each dimension alone too, or only all together.
        method: How to remove them: "zero", "mean" or "clamp", as in `dim_damage`.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". The default is that
            of `zero_dims`.
        controls: How many draws each control gets in a worst layer. By default they come in rounds, until the verdict
            can be given. 0 also leaves out the row "random", which is one random set of dimensions in every layer.
        pooling: How a model of text with no head pools its tokens into embeddings: "mean", "first", "last", "auto" or
            None, as in `find_outliers`.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    check_controls(controls)
    study = Study(model, data, sample=sample, max_tokens=max_tokens, seed=seed)
    dims, points = checked_dims(study.parts, dims), removal_points(study.parts, norms=norms)
    yardstick, change = Yardstick.of(study.parts, pooling), change_for(method, study, points)
    layers = {
        layer: Removals(study, dims, own, change).rows(controls, each=each)
        for layer, own in by_layer(study.parts, points).items()
    }
    removals = list(next(iter(layers.values())))
    trials = {(removed, layer): layers[layer][removed] for removed in removals for layer in layers}
    survey = yardstick.weigh(study, trials, controls=0, label="Damage by layer")

    tested, draws, notes = pd.DataFrame(), pd.DataFrame(), survey.notes
    if controls != 0 and len(study) < 2 * FEWEST_EXAMPLES:
        notes = [*notes, "There is too little data to choose a layer and test it. Sixteen short paragraphs are enough."]
    elif controls != 0:
        choosing, testing = study.split(share=0.5)
        losses = {name: survey.scores[name].take(choosing.rows).mean_loss for name in trials}
        worst = [max(((own, layer) for layer in layers), key=losses.__getitem__) for own in removals if own != RANDOM]
        test = yardstick.weigh(testing, {name: trials[name] for name in worst}, controls=controls, label="Worst layers")
        tested, draws, notes = test.table(_LABELS)[1:].reset_index(drop=True), test.draws(_LABELS), test.notes
    options = {"dims": dims, "method": method, "norms": sites_of(points)}
    facts = survey.provenance | {"controls": controls, "intact_loss": survey.scores[INTACT].mean_loss}
    table = survey.table(_LABELS)[1:][_SCORES].reset_index(drop=True)
    return LayerDamage(table=table, tested=tested, draws=draws, provenance=provenance(**facts, **options), notes=notes)
