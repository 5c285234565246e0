"""How much some dimensions matter."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pandas as pd

from mechfourier.core.edit import Indices, Sites, as_indices, as_sites
from mechfourier.core.verdicts import listed
from mechfourier.outliers.dimensions.trials import (
    NONE,
    RANDOM,
    Removals,
    control_means,
    name_of_all,
    removal_verdicts,
    spoken,
)
from mechfourier.outliers.dimensions.yardstick import Yardstick
from mechfourier.outliers.dimensions.zeroing import METHODS, change_for, checked_dims, removal_points, sites_of
from mechfourier.study import CONTROL_EXAMPLES, Study, Sweep

_LABELS = {"method": NONE, "removed": NONE}
_VERBS = {"zero": "Zeroing", "mean": "Putting in the mean", "clamp": "Clamping"}


class Damage(Sweep):
    """A `Sweep` whose conditions are named by their `method` and by what is `removed`.

    Each removal has two controls: as many random dimensions, and a random push that moves each vector as far. The row
    "random" is one random set of as many dimensions as all of them, on all the data.
    """

    title = "Damage"
    glossary: ClassVar = {
        "loss": ("number", "The mean loss. Lower is better."),
        "damage": ("change", "The rise in loss over the intact model, on the same data."),
        "method": ("label", "How the dimensions were removed: zeroed, set to their mean, or clamped."),
    }

    def names(self, table: pd.DataFrame) -> list[str]:
        """Each row's method and what it removes.

        Args:
            table: Some rows of `table` or of `draws`.
        """
        return (table["method"] + ": " + table["removed"]).tolist()

    def summary(self) -> str:
        """The losses under the last method, what the controls of all the dimensions give, and the verdicts."""
        intact, method = self.table["loss"].iloc[0], self.table["method"].iloc[-1]
        rows = self.table[self.table["method"] == method].query(f"removed != '{RANDOM}'")
        losses = listed(f"{row.loss:.3g} for {spoken(row.removed)}" for row in rows.itertuples())
        draws = self.draws
        if len(draws):
            draws = draws[(draws["method"] == method) & (draws["removed"] == name_of_all(self.provenance["dims"]))]
        return (
            f"{_VERBS[method]} takes the {self.provenance['objective']} loss from {intact:.3g} to {losses}. "
            f"{control_means(draws, 'damage', 'The loss changes by', '+.2g')}{removal_verdicts(rows)}"
        )


def dim_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    methods: str | Sequence[str] = "zero",
    layers: Indices | None = None,
    norms: Sites | None = None,
    controls: int | None = None,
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
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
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
    study = Study(model, data, sample=sample, max_tokens=max_tokens, seed=seed)
    layers = None if layers is None else as_indices("layers", layers)
    dims, points = checked_dims(study.parts, dims), removal_points(study.parts, layers, norms)
    yardstick, trials = Yardstick.of(study.parts, pooling), dict[Any, Any]()
    for method in methods:
        rows = Removals(study, dims, points, change_for(method, study, points)).rows(controls, test_each=test_each)
        trials |= {(method, removed): trial for removed, trial in rows.items()}
    evidence = yardstick.weigh(study, trials, controls=controls, control_examples=control_examples, label="Damage")
    return Damage.of(evidence, _LABELS, dims=dims, layers=layers, norms=sites_of(points))


def damage_trend(model: Any, data: Any, dims: Indices, **sampling: Any) -> pd.DataFrame:
    """The scores of `dim_damage` with no controls but the row "random", for a series in which a model is one point."""
    table = dim_damage(model, data, dims, controls=1, test_each=False, **sampling).table
    return table[["method", "removed", "loss", "accuracy", "damage", "damage_low", "damage_high"]]
