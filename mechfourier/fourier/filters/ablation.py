"""The paper's ablation table, with the controls that it lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import Judge, Outcomes, prepare
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.evidence import trial_of
from mechfourier.fourier.filters.bands import high_pass, low_pass
from mechfourier.fourier.filters.filter import Filter, Steering
from mechfourier.fourier.space import CUTOFF_PERIOD
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.directions import map_of
from mechfourier.interventions.intervention import MODULES
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts, settled
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Ablation(Result):
    """One row for each condition.

    `rank` is the number of directions removed, and `norm_removed` their share of the norm of what was filtered.
    `control_accuracy` is the mean accuracy without as many random directions, and `component_control_accuracy`
    without as many random components.
    """

    title = "Ablation"

    def summary(self) -> str:
        intact, rest = self.table.iloc[0], self.table.iloc[1:]
        worst = rest.loc[(rest["control_accuracy"].fillna(1) - rest["accuracy"]).idxmax()]
        control = (
            "" if pd.isna(worst.control_accuracy) else f", against {worst.control_accuracy:.1%} for random directions"
        )
        return (
            f"Intact, {intact.accuracy:.1%} are right. Removing {worst.removed!r} at {worst.sites!r} leaves "
            f"{worst.accuracy:.1%}{control}."
        )

    def overview(self) -> pd.DataFrame:
        return self.table.drop(columns=["control_loss", "component_control_loss"])

    def figure(self) -> Figure:
        labels = ["intact", *(f"{row.removed}, {row.sites}" for row in self.table.iloc[1:].itertuples())]
        names = {
            "accuracy": "these components",
            "control_accuracy": "random directions, same rank",
            "component_control_accuracy": "random components, as many",
        }
        table = charts.series(self.table.assign(removed=labels), names, "accuracy")
        title = "Accuracy after removing components from the residual stream's inputs"
        return charts.chart("bar", table, "removed", "accuracy", color="series", percent=True, title=title)


def ablate(
    model: Any,
    problems: Problems,
    *,
    filters: Mapping[str, Filter] | None = None,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    cutoff_period: float = CUTOFF_PERIOD,
    convention: str = "exact",
    numbers: Numbers = None,
    controls: int = 3,
    seed: int = 0,
) -> Ablation:
    """Score the intact model, then without the low and the high band at attention, MLP and both.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        filters: Your own named filters, in place of the paper's six.
        layers: For the paper's filters, as in `low_pass`.
        positions: Likewise.
        cutoff_period: Likewise.
        convention: Likewise.
        numbers: Likewise.
        controls: How many draws each control averages over.
        seed: Fixes the controls.
    """
    check_count("controls", controls, 0)
    check_count("seed", seed, 0)
    backend = backend_of(model)
    options: Any = {"layers": layers, "positions": positions, "cutoff_period": cutoff_period, "convention": convention}
    bands = (("low", high_pass), ("high", low_pass))
    paper = [
        (band, make(sites=sites, numbers=numbers, **options)) for band, make in bands for sites in (MODULES, *MODULES)
    ]
    named = paper if filters is None else list(filters.items()) if isinstance(filters, Mapping) else []
    if filters is not None and repr(list(options.values())) != repr([None, "last", CUTOFF_PERIOD, "exact"]):
        raise InputError(f"{', '.join(options)} describe the paper's filters. With filters=, give them to each filter.")
    if not named or any(not isinstance(chosen, Filter) or isinstance(chosen, Steering) for _, chosen in named):
        raise InputError("filters= must map names to filters, such as {'parity': mf.remove_periods(2)}.")
    draws = Draws(controls, seed)
    trials = [trial_of(backend, [chosen], draws) for _, chosen in named]
    edits = [trial.condition[0] for trial in trials]
    ranks, space = [map_of(edit).rank for edit in edits], named[-1][1]._space(backend)
    control_edits = [
        draw for trial in trials for kind in ("directions", "components") for draw in trial.controls.get(kind, ())
    ]
    found = prepare(backend, problems, settled(backend, numbers, tuple(edits)))
    judge = Judge(backend, problems, found)

    def work(batch: PromptBatch) -> Tally:
        meters = [_Meter(edit) for edit in edits]
        tally = judge.tally(batch, [(), *(meter.condition for meter in meters), *control_edits])
        tally.sums["norms"] = torch.stack([meter.squares() for meter in meters])
        return tally

    total = found.total(work, "Ablation", conditions=[(), *([edit] for edit in edits)])
    outcomes = Outcomes.of(total, problems)
    rows = [{"removed": "none", "sites": "none", "rank": 0, "norm_removed": 0.0, **outcomes.scores(0)}]
    for index, ((name, chosen), (lost, whole)) in enumerate(zip(named, total.sums["norms"], strict=True)):
        sites = "both" if set(chosen.sites) == set(MODULES) else "+".join(chosen.sites)
        row = {"removed": name, "sites": sites, "rank": ranks[index], "norm_removed": float(lost / whole) ** 0.5}
        row |= outcomes.scores(1 + index)
        for kind, prefix in enumerate(("control", "component_control")):
            first = 1 + len(edits) + (2 * index + kind) * controls
            row[f"{prefix}_accuracy"] = float(outcomes.correct[:, first : first + controls].double().mean())
            row[f"{prefix}_loss"] = float(outcomes.loss[:, first : first + controls].mean())
        rows.append(row)
    facts = {"filters": [repr(chosen) for _, chosen in named], "controls": controls, "seed": seed}
    made = provenance(
        **model_facts(backend), **space.facts(), cutoff_period=cutoff_period, examples=len(problems), **facts
    )
    return Ablation(table=pd.DataFrame(rows), provenance=made, notes=outcomes.notes(backend))


class _Meter:
    """An edit between two others that change nothing, but see the last position before it and after it."""

    def __init__(self, edit: Edit) -> None:
        self._met: dict[Point, Tensor] = {}
        self._squares: dict[Point, Tensor] = {}
        before, after = (replace(edit, function=see, positions="last") for see in (self._before, self._after))
        self.condition = [before, edit, after]

    def _before(self, x: Tensor, point: Point) -> Tensor:
        self._met[point] = x.float()
        return x

    def _after(self, x: Tensor, point: Point) -> Tensor:
        met = self._met.pop(point)
        if point not in self._squares:  # The scoring pass, and not a decoding step.
            self._squares[point] = torch.stack([(met - x).square().sum(), met.square().sum()]).cpu()
        return x

    def squares(self) -> Tensor:
        """The squared norm that the edit removed, and the squared norm that it met."""
        return torch.stack(list(self._squares.values())).double().sum(0)
