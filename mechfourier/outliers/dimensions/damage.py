"""How much some dimensions matter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, Sites, as_indices, as_sites
from mechfourier.core.reading import Glossary
from mechfourier.core.result import Result, provenance
from mechfourier.engine.scoring import INTACT, Scores, mean_of
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, Evidence, Trial, check_control_examples
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.trials import RANDOM, Name, Removals, groups_of, scores_by_row
from mechfourier.outliers.dimensions.yardstick import Yardstick, can_be_tested
from mechfourier.outliers.dimensions.zeroing import METHODS, change_for, checked_dims, removal_points, sites_of
from mechfourier.outliers.findings import P_VALUES, REMOVAL_CONTROLS, p_columns, removal_verdicts
from mechfourier.outliers.states import sampled
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws

DAMAGE_COLUMNS: Glossary = {
    **P_VALUES,
    "loss": ("number", "The mean loss. Lower is better."),
    "damage": ("change", "The rise in loss over the intact model, on the same data."),
    "dims_damage": ("change", "The mean rise in loss without as many random dimensions."),
    "push_damage": ("change", "The mean rise in loss under a random push of the same length."),
}
TOO_LITTLE_TO_TEST = "There is too little data to set anything against controls. Sixteen short paragraphs are enough."


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Damage(Result):
    """`loss`, `accuracy` and `damage` (the rise in loss, with a paired interval) by `method` and what is `removed`.

    Each removal has two controls: as many random dimensions, and a random push that moves each vector as far.
    `dims_damage` and `push_damage` are the means of their draws, with the range. `p_dims` and `p_push` are the
    p-values, and `p_value` is the larger. The row "random" is the mean of the first control for all the dimensions.

    Attributes:
        draws: Every draw of every control, each after its real removal on the same examples.
    """

    title = "Damage"
    glossary: ClassVar = {
        **DAMAGE_COLUMNS,
        "method": ("label", "How the dimensions were removed: zeroed, set to their mean, or clamped."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        method = self.table["method"].iloc[-1]
        rows = self.table[self.table["method"] == method]
        named = ", ".join(f"{row.removed} {row.loss:.3g}" for row in rows.itertuples())
        objective, intact = self.provenance["objective"], self.table["loss"].iloc[0]
        losses = f"The {objective} loss is {intact:.3g} intact. By method {method!r}: {named}."
        return " ".join([losses, *removal_verdicts(rows["removed"].tolist(), rows, self.draws)])

    def overview(self) -> pd.DataFrame:
        """The table without the ranges of the draws, which the figure shows."""
        return without_ranges(self.table)

    def figure(self) -> Figure:
        if self.draws.empty:
            labels = {"damage": "rise in loss", "removed": "dimensions"}
            changed = self.table.iloc[1:]
            return charts.chart("bar", changed, "removed", "damage", color="method", labels=labels, title=self.title)
        real = self.table[~self.table["removed"].isin(["none", RANDOM])]
        real, draws = (rows.assign(row=rows["method"] + ": " + rows["removed"]) for rows in (real, self.draws))
        return beside_draws(real, draws, "row", "damage", label="rise in loss", title=self.title)


def dim_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    methods: str | Sequence[str] = "zero",
    layers: Indices | None = None,
    norms: Sites | None = None,
    controls: int = DRAWS,
    test_each: bool = True,
    control_examples: int | None = CONTROL_EXAMPLES,
    pooling: str | None = "auto",
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Damage:
    """Remove each dimension alone and all together, beside random dimensions and random pushes of the same length.

    The first control asks whether these dimensions matter more than others. The second asks whether that is only
    because they are large, so that removing them is a large change.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio. To test dimensions that were found on some data, give other
            data or another seed.
        dims: The dimensions to remove.
        methods: One or several of "zero"; "mean", which puts in the dimension's mean on the data; and "clamp", which
            clips it to the largest magnitude that the median dimension reaches.
        layers: The layers to remove them from. By default, all.
        norms: The norms whose outputs are changed: any of "ln1", "ln2", "ln_final" and "embed_ln". The default is that
            of `zero_dims`.
        controls: How many draws each control gets, which the row "random" averages over. 19 are the fewest that can
            give a p-value of 0.05, and each costs what a removal does.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        control_examples: Removals are ranked among their draws on this many evenly spaced pieces, at least 64. None
            uses all.
        pooling: How a model of text with no head pools its tokens into embeddings: "mean", "first", "last", "auto" or
            None, as in `find_outliers`.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    methods = as_sites(methods, METHODS, "methods")
    check_control_examples(control_examples)
    backend, draws = backend_of(model), Draws(controls, seed)
    layers = None if layers is None else as_indices("layers", layers)
    dims, points = checked_dims(backend, dims), removal_points(backend, layers, norms)
    yardstick, samples = Yardstick.of(backend, pooling), sampled(backend, data, sample, max_tokens, seed)
    tested = list(groups_of(dims, each=test_each)) if can_be_tested(samples) else []
    trials: dict[Name, Trial] = {}
    for method in methods:
        removals = Removals(backend, dims, points, draws, change_for(method, samples, points))
        trials |= removals.rows(groups_of(dims), tested, method)
    evidence = yardstick.weigh(samples, trials, "Damage", control_examples)
    rows: list[dict[str, Any]] = [
        {"method": "none", "removed": "none"} | damage_columns(evidence.intact, evidence.intact)
    ]
    for name, scores in scores_by_row(evidence).items():
        row = {"method": name.setting, "removed": name.removed} | damage_columns(mean_of(scores), evidence.intact)
        rows.append(row | control_columns(evidence, name))
    notes = samples.notes + evidence.notes()
    if controls and not tested:
        notes.append(TOO_LITTLE_TO_TEST)
    options = {
        "dims": dims,
        "layers": layers,
        "norms": sites_of(points),
        "controls": controls,
        "max_tokens": max_tokens,
    }
    return Damage(
        table=pd.DataFrame(rows),
        draws=evidence.draws_table(lambda name: {"method": name.setting, "removed": name.removed}),
        provenance=provenance(**yardstick.facts(samples), **options, control_examples=len(evidence.rows)),
        notes=notes,
    )


def damage_trend(
    model: Any, data: Any, dims: Indices, *, sample: int | None = None, max_tokens: int | None = None, seed: int = 0
) -> pd.DataFrame:
    """The table of `dim_damage` with three draws and no verdict, for a series of models where each is one point."""
    found = dim_damage(model, data, dims, controls=3, test_each=False, sample=sample, max_tokens=max_tokens, seed=seed)
    return found.table[["method", "removed", "loss", "accuracy", "damage", "damage_low", "damage_high"]]


def damage_columns(scores: Scores, intact: Scores) -> dict[str, float]:
    return {"loss": scores.mean_loss, "accuracy": scores.accuracy, **scores.damage_columns(intact)}


def control_columns(evidence: Evidence, name: Name) -> dict[str, float]:
    """Each control's mean damage with the range of its draws, and the p-values."""
    intact, columns = evidence.on_subset(INTACT).mean_loss, dict[str, float]()
    for kind in REMOVAL_CONTROLS:
        damage = pd.Series([draw.mean_loss - intact for draw in evidence.draws[name].get(kind, [])], dtype=float)
        stem = f"{kind}_damage"
        columns |= {stem: damage.mean(), f"{stem}_min": damage.min(), f"{stem}_max": damage.max()}
    return columns | p_columns(evidence.p_values(name))


def without_ranges(table: pd.DataFrame) -> pd.DataFrame:
    """A table without the ranges of its draws, and without any column of controls that were not drawn."""
    ranges = [name for name in table if name.endswith(("_min", "_max"))]
    undrawn = [name for name in DAMAGE_COLUMNS if name in table and table[name].isna().all()]
    return table.drop(columns=ranges + undrawn)
