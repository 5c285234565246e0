"""The paper's ablation table, with the controls that it lacks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, as_positions
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.scoring import INTACT, notes_on
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, Trial, check_control_examples, weigh
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.filters import columns
from mechfourier.fourier.filters.bands import high_pass, low_pass
from mechfourier.fourier.filters.filter import Filter, Steering
from mechfourier.fourier.filters.maps import leakage
from mechfourier.fourier.filters.metering import MeteredProblems, norm_removed
from mechfourier.fourier.readout.selection import circle_notes
from mechfourier.fourier.space import CUTOFF_PERIOD, NumberSpace
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.interventions.directions import map_of
from mechfourier.interventions.intervention import MODULES
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import circle_for, settled
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Ablation(Result):
    """One row for each condition, after the intact model's.

    `rank` is the number of directions removed, `norm_removed` their share of the norm of what was filtered, and
    `leakage` the share of the change that lands on other periods. `damage` and `accuracy_change` are paired with the
    intact model. The columns `control_*` are for as many random directions, `component_control_*` for as many random
    components, and `push_control_*` for a random push of the same length. Each has the mean and the range of its
    draws and a p-value, and `p_value` is the largest of the three.

    Attributes:
        draws: Every draw of every control, each after its real condition on the same problems.
    """

    title = "Ablation"
    glossary: ClassVar = {
        **columns.GLOSSARY,
        "removed": ("label", "The band or filter that was removed. Low means long periods, and high short ones."),
        "sites": ("label", "Whose output was filtered: attention's, the MLPs' or both."),
        "rank": ("count", "How many directions were removed."),
        "norm_removed": ("share", "The length of what was removed, over that of the vectors that were filtered."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, rest = self.table.iloc[0], _named(self.table.iloc[1:]).sort_values("loss", ascending=False)
        if "p_value" not in rest:
            worst = rest.iloc[0]
            return f"Intact, {intact.accuracy:.1%} are right; without {worst.condition}, {worst.accuracy:.1%}."
        findings = {f"{row.condition}, which leaves {row.accuracy:.1%}": row.p_value for row in rest.itertuples()}
        if rest["p_value"].isna().all():
            return f"Intact, {intact.accuracy:.1%} are right. Worst is {next(iter(findings))}. {verdict(findings)}"
        return f"Intact, {intact.accuracy:.1%} are right. {verdict(findings)}"

    def overview(self) -> pd.DataFrame:
        first = ["removed", "sites", "rank", "norm_removed", "leakage", "accuracy", "loss"]
        return columns.shown(self.table, first + columns.SHOWN)

    def figure(self) -> Figure:
        """Each condition's accuracy, in front of its controls' draws."""
        if self.draws.empty:
            return self._means_figure()
        title = f"Accuracy without some components (intact: {self.table['accuracy'].iloc[0]:.1%})"
        return self._beside_draws("accuracy", "accuracy", title, percent=True)

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.draws.empty else [self.figure(), self.loss_figure()]

    def loss_figure(self) -> Figure:
        """The rise in loss, by which conditions and draws are ranked."""
        if self.draws.empty:
            raise InputError("This ablation holds no draws. Run it with controls=19.")
        return self._beside_draws("damage", "rise in loss", "Rise in loss without some components")

    def _beside_draws(self, value: str, label: str, title: str, *, percent: bool = False) -> Figure:
        real, draws = _named(self.table.iloc[1:]), _named(self.draws)
        return beside_draws(real, draws, "condition", value, label=label, title=title, percent=percent)

    def _means_figure(self) -> Figure:
        names = {
            "accuracy": "these components",
            "control_accuracy": "random directions, same rank",
            "component_control_accuracy": "random components, as many",
        }
        table = self.table.assign(removed=["intact", *_named(self.table)["condition"][1:]])
        table = charts.series(table, names, "accuracy").dropna(subset="accuracy")
        title = "Accuracy without some components"
        return charts.chart("bar", table, "removed", "accuracy", color="series", percent=True, title=title)


def _named(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(condition=[f"{row.removed} at {row.sites}" for row in table.itertuples()])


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
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> Ablation:
    """Score the intact model, then without the low and the high band at attention, MLP and both.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        filters: Your own named filters, in place of the paper's six.
        layers: The layers that the paper's filters act in. By default, all.
        positions: The tokens that the paper's filters act on, as in `low_pass`.
        cutoff_period: Where the paper's two bands meet.
        convention: "exact" or "paper", for the paper's filters.
        numbers: The number space of the score, and of every filter that has none of its own.
        controls: How many draws each of the three controls gets. 19 are the fewest that can give a p-value of 0.05.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    check_control_examples(control_examples)
    numbers = circle_for(backend, problems, numbers)
    named = _named_filters(backend, filters, layers, positions, cutoff_period, convention)
    chosen = dict(enumerate(each for _, each in named))
    spaces = _spaces(backend, chosen, numbers)
    edits = {row: each._bind_in(backend, spaces[row]) for row, each in chosen.items()}
    dataset = MeteredProblems(backend, problems, settled(backend, numbers, tuple(edits.values())), edits)
    trials = {}
    for row, edit in edits.items():
        drawn = chosen[row]._controls(backend, edit, draws) if controls else {}
        trials[row] = Trial([edit], {kind: [[draw] for draw in own] for kind, own in drawn.items()})
    evidence = weigh(dataset, trials, "Ablation", control_examples=control_examples)

    def labels(row: int) -> dict[str, Any]:
        name, each = named[row]
        return {"removed": name, "sites": "both" if set(each.sites) == set(MODULES) else "+".join(each.sites)}

    intact = {"removed": "none", "sites": "none", "rank": 0, "norm_removed": 0.0, "leakage": math.nan}
    rows = [intact | evidence.row(INTACT)]
    for row, space in spaces.items():
        linear: Any = map_of(edits[row])
        size = {"rank": linear.rank, "norm_removed": norm_removed(evidence.scores[row])}
        size["leakage"] = leakage(space, chosen[row]._choose(space), linear)
        rows.append(labels(row) | size | evidence.row(row) | columns.control_columns(evidence, row))
    made = provenance(
        **dataset.facts(),
        **spaces[len(named) - 1].facts(),
        cutoff_period=cutoff_period,
        filters=[repr(each) for each in chosen.values()],
        controls=controls,
        control_examples=len(evidence.rows),
        seed=seed,
    )
    notes = list(dict.fromkeys(note for space in spaces.values() for note in space.notes))
    if filters is None and spaces[0].spelling.ids:
        notes.append(f"The low band is the frequencies up to {spaces[0].band('low', cutoff_period)[-1]}.")
    notes += circle_notes(spaces[0].spelling, dataset)
    notes += notes_on(dataset, evidence.intact) + evidence.notes()
    return Ablation(table=pd.DataFrame(rows), draws=evidence.draws_table(labels), provenance=made, notes=notes)


def _named_filters(
    backend: Backend,
    filters: Mapping[str, Filter] | None,
    layers: Indices | None,
    positions: str | Indices,
    cutoff: float,
    convention: str,
) -> list[tuple[str, Filter]]:
    if filters is None:
        places = (MODULES, *MODULES) if "mlp" in backend.writers() else backend.writers()
        return [
            (band, make(sites=at, layers=layers, positions=positions, cutoff_period=cutoff, convention=convention))
            for band, make in (("low", high_pass), ("high", low_pass))
            for at in places
        ]
    if layers is not None or (as_positions(positions), cutoff, convention) != ("last", CUTOFF_PERIOD, "exact"):
        raise InputError(
            "layers, positions, cutoff_period, convention describe the paper's filters. "
            "With filters=, give them to each filter."
        )
    named = list(filters.items()) if isinstance(filters, Mapping) else []
    if not named or any(not isinstance(each, Filter) or isinstance(each, Steering) for _, each in named):
        raise InputError("filters= must map names to filters, such as {'parity': mf.remove_periods(2)}.")
    return named


def _spaces(backend: Backend, filters: dict[int, Filter], numbers: Numbers) -> dict[int, NumberSpace]:
    """Each filter's number space. Building one costs more than a narrow filter does, so filters share them."""
    shared, space = settled(backend, numbers), cache(partial(NumberSpace, backend))
    return {
        row: space(shared if each.numbers is None else settled(backend, each.numbers), each.convention)
        for row, each in filters.items()
    }
