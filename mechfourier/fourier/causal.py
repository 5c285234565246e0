"""Which periods the answer depends on, and where: removing them one at a time, and steering with them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns, ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.evaluation.answers import run_conditions
from mechfourier.fourier.filters import MODULES, applying, constraint, mean_states, turning
from mechfourier.fourier.lens import fourier_lens
from mechfourier.fourier.projection import null_projection
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.hooks import model_facts
from mechfourier.patching import Sites, as_sites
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
        return charts.heatmaps(table, "layer", "period", "damage", facet="site", columns=3, title=title)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.residue_figure()]

    def residue_figure(self) -> Figure:
        """Where the errors fall when a period is removed everywhere."""
        table = _named(self.residues[self.residues["site"] == "all"])
        labels = {"residue": f"error modulo {self.provenance['modulus']}", "share": "share of errors"}
        return charts.heatmaps(table, "residue", "period", "share", labels=labels, title="Errors without each period")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SteeringTest(Result):
    """For each `shift`: how often the prediction `moved` to the answer plus the shift, and how often it `stayed`.

    `control_moved` turns as many random other components instead. Targets outside the number space are left out.
    """

    title = "Steering"

    def summary(self) -> str:
        periods = ", ".join(f"{period:.4g}" for period in self.provenance["periods"])
        return (
            f"Turning periods {periods} moves the answer as predicted {self.table['moved'].mean():.1%} of the time, "
            f"against {self.table['control_moved'].mean():.1%} for random components."
        )

    def figure(self) -> Figure:
        table = charts.series(self.table, {"moved": "chosen periods", "control_moved": "random components"}, "moved")
        labels = {"moved": "predictions at answer + shift"}
        return charts.chart(
            "bar", table, "shift", "moved", color="series", labels=labels, percent=True, title=self.title
        )


def _named(table: pd.DataFrame) -> pd.DataFrame:
    labels = [f"{row.period:.5g}" + " (random)" * row.control for row in table.itertuples()]
    return table.assign(period=labels)


def chosen_or_peaks(
    model: Any,
    problems: Problems,
    space: NumberSpace,
    periods: Periods | None,
    components: Indices | None,
    numbers: Numbers,
) -> list[int]:
    """The components asked for, or else those of the lens's peaks, from the shortest period to the longest."""
    if periods is not None or components is not None:
        return space.choose(periods, components)
    if (peaks := fourier_lens(model, problems, numbers=numbers).peaks()).empty:
        raise InputError("The lens finds no peak in this model, so there is no period to test. Give periods=.")
    return sorted(set(peaks["component"].tolist()), reverse=True)


def _others(space: NumberSpace, chosen: list[int], count: int, rng: random.Random) -> list[int]:
    """Random components, away from the chosen ones and from the neighbours that those spill into."""
    rest = sorted(set(space.components) - set(chosen))
    apart = [k for k in rest if k - 1 not in chosen and k + 1 not in chosen]
    pool = apart if len(apart) >= count else rest
    return rng.sample(pool, min(count, len(pool)))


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
    anatomy = Anatomy(model)
    space, points = NumberSpace(anatomy, numbers), anatomy.points(as_sites(sites), layers)
    chosen = chosen_or_peaks(model, problems, space, periods, components, numbers)
    labels: list[dict[str, Any]] = []
    conditions: list[list[Edit]] = [[]]
    for k in chosen + _others(space, chosen, controls, random.Random(seed)):
        function = applying(null_projection(constraint(space, [k])))
        for (site, layer), where in [(("all", None), points), *((point, (point,)) for point in points)]:
            labels.append(
                {"period": space.cycle / k, "component": k, "control": k not in chosen, "site": site, "layer": layer}
            )
            conditions.append([Edit(where, function, "last")])
    outcomes = run_conditions(anatomy, problems, conditions, "Causal map", numbers)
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
        provenance=provenance(**model_facts(anatomy), **space.facts(), examples=len(problems), **facts),
        notes=outcomes.notes(anatomy),
    )


def steering_test(
    model: Any,
    problems: Problems,
    *,
    shifts: Sequence[int] = (-10, -3, -1, 1, 2, 5, 10, 50),
    periods: Periods | None = None,
    components: Indices | None = None,
    sites: Sites = "resid",
    layers: Indices | None = None,
    keep_mean: Problems | None = None,
    numbers: Numbers = None,
    seed: int = 0,
) -> SteeringTest:
    """How often `steer` moves the answer by each shift. The periods are by default the lens's peaks.

    The other options are those of `steer`, and `seed` fixes the control.
    """
    anatomy, sites = Anatomy(model), as_sites(sites)
    space, shifts = NumberSpace(anatomy, numbers), as_indices("shifts", shifts, negative=True)
    if not shifts:
        raise InputError("shifts= is empty.")
    points = anatomy.points(sites, anatomy.n_layers - 1 if layers is None and "resid" in sites else layers)
    chosen = chosen_or_peaks(model, problems, space, periods, components, numbers)
    groups = [group for group in (chosen, _others(space, chosen, len(chosen), random.Random(seed))) if group]
    means = None if keep_mean is None else mean_states(anatomy, keep_mean, points, numbers)
    edits = [
        [Edit(points, applying(turning(space, group, shift), means), "last")] for shift in shifts for group in groups
    ]
    outcomes = run_conditions(anatomy, problems, [[], *edits], "Steering", numbers)
    rows = []
    for shift, predicted in zip(shifts, outcomes.predicted[:, 1:].split(len(groups), dim=1), strict=True):
        target = outcomes.answers + shift
        if space.spelling.words:  # Weekdays and months wrap around.
            target %= space.size
        inside: Tensor = (target >= space.start) & (target < space.start + space.size)
        hits = (predicted == target[:, None])[inside].double()
        rows.append(
            {"shift": shift, "problems": len(hits), **rate_columns("moved", hits[:, 0])}
            | {"stayed": float((predicted[:, 0] == outcomes.answers)[inside].double().mean())}
            | {"control_moved": float(hits[:, 1:].mean())}
        )
    facts = {"periods": [space.cycle / k for k in chosen], "points": points, "keep_mean": keep_mean, "seed": seed}
    made = provenance(**model_facts(anatomy), **space.facts(), examples=len(problems), **facts)
    return SteeringTest(table=pd.DataFrame(rows), provenance=made, notes=outcomes.notes(anatomy))
