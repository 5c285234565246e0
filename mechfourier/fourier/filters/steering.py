"""Whether turning the waves moves the answer as they predict."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Sites, as_indices, as_sites
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import prepare, run_conditions
from mechfourier.engine.states import mean_states
from mechfourier.fourier.filters.choice import chosen_or_peaks, other_components
from mechfourier.fourier.filters.filter import steering_points
from mechfourier.fourier.filters.maps import turning
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.interventions.directions import Applied
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts, suspended
from mechfourier.plots import charts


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
    backend, sites = backend_of(model), as_sites(sites)
    space, shifts = NumberSpace(backend, numbers), as_indices("shifts", shifts, negative=True)
    if not shifts:
        raise InputError("shifts= is empty.")
    points = steering_points(backend, sites, layers)
    chosen = chosen_or_peaks(model, problems, space, periods, components, numbers)
    groups = [group for group in (chosen, other_components(space, chosen, len(chosen), random.Random(seed))) if group]
    with suspended(backend):
        means = None if keep_mean is None else mean_states(prepare(backend, keep_mean, space.spelling), points)
    edits = [
        [Edit(points, Applied(turning(space, group, shift), means), "last")] for shift in shifts for group in groups
    ]
    outcomes = run_conditions(backend, problems, [[], *edits], "Steering", numbers)
    rows = []
    for shift, predicted in zip(shifts, outcomes.predicted[:, 1:].split(len(groups), dim=1), strict=True):
        target = outcomes.answers + shift
        if space.spelling.words:  # Weekdays and months wrap around.
            target %= space.size
        inside: Tensor = (target >= space.start) & (target < space.start + space.size)
        if not inside.any():
            continue
        hits = (predicted == target[:, None])[inside].double()
        rows.append(
            {"shift": shift, "problems": len(hits), **rate_columns("moved", hits[:, 0])}
            | {"stayed": float((predicted[:, 0] == outcomes.answers)[inside].double().mean())}
            | {"control_moved": float(hits[:, 1:].mean())}
        )
    if not rows:
        raise InputError(f"shifts={list(shifts)} take every answer out of the number space. Choose smaller ones.")
    facts = {"periods": [space.cycle / k for k in chosen], "points": points, "keep_mean": keep_mean, "seed": seed}
    made = provenance(**model_facts(backend), **space.facts(), examples=len(problems), **facts)
    return SteeringTest(table=pd.DataFrame(rows), provenance=made, notes=outcomes.notes(backend))
