"""Which periods the answer depends on, and where."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Edit, Indices, Sites, as_sites
from mechfourier.core.errors import check_count
from mechfourier.core.projection import null_projection
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import run_conditions
from mechfourier.fourier.filters.choice import chosen_or_peaks, other_components
from mechfourier.fourier.filters.maps import constraint
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.interventions.directions import Applied
from mechfourier.interventions.intervention import MODULES
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts
from mechfourier.plots.spectra import SITE_NAMES


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CausalMap(Result):
    """For each `period`, `site` and `layer`: accuracy and the rise in loss (`damage`) without it.

    Rows marked `control` are random other components. Rows with the site "all" remove the period everywhere at once.

    Attributes:
        residues: For the same rows, the share of the wrong numbers whose error has each residue.
    """

    title = "Causal map"

    residues: pd.DataFrame

    def summary(self) -> str:
        everywhere = self.overview()
        named = ", ".join(
            f"{row.period:.4g}: {row.accuracy:.1%}" for row in everywhere[~everywhere["control"]].head(8).itertuples()
        )
        controls = everywhere["accuracy"][everywhere["control"]]
        against = f" Without a random component, {controls.mean():.1%}." if len(controls) else ""
        intact = self.provenance["intact_accuracy"]
        return f"Intact, {intact:.1%} are right. Without one period in every layer: {named}.{against}"

    def overview(self) -> pd.DataFrame:
        """The rows that remove a period everywhere."""
        return (
            self.table[self.table["site"] == "all"]
            .drop(columns=["site", "layer"])
            .sort_values("damage", ascending=False)
        )

    def figure(self) -> Figure:
        table = _named(self.table[self.table["site"] != "all"]).replace({"site": SITE_NAMES}).astype({"layer": int})
        title = "Rise in loss when one period is removed from one module"
        return charts.heatmaps(table, "layer", "period", "damage", facet="site", columns=3, log_from=1e-4, title=title)

    def figures(self) -> list[Figure]:
        has_errors = self.residues.query("site == 'all'")["share"].notna().any()
        return [self.figure(), *([self.residue_figure()] if has_errors else [])]

    def residue_figure(self) -> Figure:
        """Where the errors fall when a period is removed everywhere."""
        table = _named(self.residues[self.residues["site"] == "all"])
        labels = {"residue": f"error modulo {self.provenance['modulus']}", "share": "share of errors"}
        return charts.heatmaps(table, "residue", "period", "share", labels=labels, title="Errors without each period")


def _named(table: pd.DataFrame) -> pd.DataFrame:
    labels = [f"{row.period:.5g}" + " (random)" * row.control for row in table.itertuples()]
    return table.assign(period=labels)


def causal_map(
    model: Any,
    problems: Problems,
    *,
    periods: Periods | None = None,
    components: Indices | None = None,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    modulus: int = 10,
    numbers: Numbers = None,
    controls: int = 2,
    seed: int = 0,
) -> CausalMap:
    """Remove single periods, from each module in turn and from all at once.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: By default, every peak of the lens.
        components: The same by index.
        sites: One or several of "attn", "mlp" and "resid".
        layers: By default, all.
        modulus: The errors are sorted by their residue modulo this.
        numbers: As in `fourier_lens`.
        controls: How many random other components get the same treatment.
        seed: Fixes those.
    """
    check_count("modulus", modulus, 2)
    check_count("controls", controls, 0)
    backend = backend_of(model)
    space, points = NumberSpace(backend, numbers), backend.points(as_sites(sites), layers)
    chosen = chosen_or_peaks(model, problems, space, periods, components, numbers)
    labels: list[dict[str, Any]] = []
    conditions: list[list[Edit]] = [[]]
    for k in chosen + other_components(space, chosen, controls, random.Random(seed)):
        function = Applied(null_projection(constraint(space, [k])))
        for (site, layer), where in [(("all", None), points), *((point, (point,)) for point in points)]:
            labels.append(
                {"period": space.cycle / k, "component": k, "control": k not in chosen, "site": site, "layer": layer}
            )
            conditions.append([Edit(where, function, "last")])
    outcomes = run_conditions(backend, problems, conditions, "Causal map", numbers)
    rows, residues = [], []
    for index, label in enumerate(labels, 1):
        error = outcomes.predicted[:, index] - outcomes.answers
        wrong = error[error.isfinite() & (error != 0)] % modulus
        residues += [label | {"residue": r, "share": float((wrong == r).double().mean())} for r in range(modulus)]
        modular = {f"accuracy_mod_{m}": float(outcomes.right_modulo(index, m).double().mean()) for m in (2, 5, 10)}
        rows.append(
            label
            | outcomes.scores(index)
            | ratio_columns("damage", outcomes.loss[:, index] - outcomes.loss[:, 0])
            | modular
        )
    facts = {"intact_accuracy": outcomes.scores(0)["accuracy"], "modulus": modulus, "seed": seed}
    return CausalMap(
        table=pd.DataFrame(rows).astype({"layer": "Int64"}),
        residues=pd.DataFrame(residues).astype({"layer": "Int64"}),
        provenance=provenance(**model_facts(backend), **space.facts(), examples=len(problems), **facts),
        notes=outcomes.notes(backend),
    )
