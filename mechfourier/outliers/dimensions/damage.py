"""How much some dimensions matter, and in which layers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, Point, Sites
from mechfourier.core.errors import check_choice, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.engine.legacy import sweep
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import Backend, backend_of
from mechfourier.outliers.dimensions.zeroing import (
    METHODS,
    change_for,
    checked_dims,
    groups_of,
    random_dims,
    removal,
    removal_points,
)
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Damage(Result):
    """`loss`, `accuracy` and `damage` (the rise in loss, with a paired interval) by `method` and what is `removed`."""

    title = "Damage"

    def summary(self) -> str:
        rows = self.table[self.table["method"] == self.table["method"].iloc[-1]]
        named = ", ".join(f"{row.removed} {row.loss:.3g}" for row in rows.itertuples())
        objective, intact = self.provenance["objective"], self.table["loss"].iloc[0]
        return f"The {objective} loss is {intact:.3g} intact. By method {rows['method'].iloc[0]!r}: {named}."

    def figure(self) -> Figure:
        labels = {"damage": "rise in loss", "removed": "dimensions"}
        return charts.chart(
            "bar", self.table.iloc[1:], "removed", "damage", color="method", labels=labels, title=self.title
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LayerDamage(Result):
    """The same as `Damage`, one `layer` at a time. A final norm counts as the layer after the last."""

    title = "Damage by layer"

    def summary(self) -> str:
        worst = ", ".join(
            f"{row.removed} in layer {row.layer} ({row.damage:+.2f})" for row in self.overview().itertuples()
        )
        return f"Most damage from one layer: {worst}."

    def overview(self) -> pd.DataFrame:
        """Each removal in the layer where it hurts most."""
        return self.table.loc[self.table.groupby("removed", sort=False)["damage"].idxmax()]

    def figure(self) -> Figure:
        labels = {"damage": "rise in loss", "layer": "the one layer in which it is removed"}
        return charts.chart("line", self.table, "layer", "damage", color="removed", labels=labels, title=self.title)


def dim_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    methods: str | Sequence[str] = "zero",
    layers: Indices | None = None,
    norms: Sites | None = None,
    controls: int = 3,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Damage:
    """Remove each dimension alone and all together, beside as many random ones.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: As in `find_outliers`.
        dims: The dimensions.
        methods: One or several of "zero"; "mean", which puts in the dimension's mean on the data; and "clamp", which
            clips it to the largest magnitude that the median dimension reaches.
        layers: As in `zero_dims`.
        norms: As in `zero_dims`.
        controls: How many draws the random control averages over.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: As in `evaluate`.
        seed: Fixes the sample, the masks and the controls.
    """
    methods = [methods] if isinstance(methods, str) else list(methods)
    for method in methods or [""]:
        check_choice("methods", method, METHODS)
    backend = backend_of(model)
    dims, points = checked_dims(backend, dims), removal_points(backend, layers, norms)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed)
    changes = {method: change_for(method, samples, points) for method in methods}
    draws = _draws(backend, dims, True, controls, seed)
    plan = [
        ({"method": m, "removed": name}, [removal(backend, d, points, changes[m]) for d in sets])
        for m in methods
        for name, sets in draws.items()
    ]
    intact, rows = _measure(samples, plan, "Damage")
    made = provenance(**samples.facts(), dims=dims, layers=layers, norms=norms, controls=controls)
    return Damage(
        table=pd.DataFrame([{"method": "none", "removed": "none", **intact}, *rows]),
        provenance=made,
        notes=samples.notes,
    )


def layer_damage(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    each: bool = True,
    method: str = "zero",
    norms: Sites | None = None,
    controls: int = 1,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> LayerDamage:
    """Remove dimensions in one layer at a time: together, and if `each` alone too. Options as in `dim_damage`."""
    backend = backend_of(model)
    dims, points = checked_dims(backend, dims), removal_points(backend, norms=norms)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed)
    change = change_for(method, samples, points)
    plan = [
        ({"removed": name, "layer": layer}, [removal(backend, chosen, own, change) for chosen in sets])
        for name, sets in _draws(backend, dims, each, controls, seed).items()
        for layer, own in by_layer(backend, points).items()
    ]
    intact, rows = _measure(samples, plan, "Damage by layer")
    made = provenance(**samples.facts(), dims=dims, method=method, norms=norms, intact_loss=intact["loss"])
    return LayerDamage(table=pd.DataFrame(rows), provenance=made, notes=samples.notes)


def by_layer(backend: Backend, points: Sequence[Point]) -> dict[int, list[Point]]:
    grouped: dict[int, list[Point]] = {}
    for point in points:
        grouped.setdefault(backend.depth(point), []).append(point)
    return dict(sorted(grouped.items()))


def _draws(backend: Backend, dims: list[int], each: bool, controls: int, seed: int) -> dict[str, list[list[int]]]:
    """For each row of the table, the sets of dimensions that it averages over."""
    check_count("controls", controls, 0)
    rng, groups = random.Random(seed), groups_of(dims)
    draws = {name: [group] for name, group in groups.items() if each or group == dims}
    return draws | (
        {"random": [random_dims(backend, dims, len(dims), rng) for _ in range(controls)]} if controls else {}
    )


def _measure(
    samples: Samples, plan: list[tuple[dict[str, Any], list]], description: str
) -> tuple[dict[str, float], list[dict]]:
    losses, _ = sweep(samples, [condition for _, conditions in plan for condition in conditions], description)
    rows, start = [], 1
    for labels, conditions in plan:
        rows.append(labels | losses.row(range(start, start + len(conditions))))
        start += len(conditions)
    return losses.row(0), rows
