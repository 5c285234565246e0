"""Which periods the answer depends on, and where."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Condition, Edit, Indices, Point, Sites, as_list, as_sites
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.projection import LowRankMap
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.scoring import errors_of
from mechfourier.evaluation.evidence import (
    CONTROL_EXAMPLES,
    Evidence,
    Trial,
    check_control_examples,
    evenly_spaced,
    weigh,
)
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.filters import columns, maps
from mechfourier.fourier.filters.choice import (
    choose_waves,
    notes_in,
    other_components,
)
from mechfourier.fourier.space import NumberSpace, Periods, period_of, wave_name
from mechfourier.fourier.splits import set_aside
from mechfourier.interventions.controls import DRAWS, Draws, pushes
from mechfourier.interventions.directions import Applied, random_removals
from mechfourier.interventions.intervention import MODULES, present
from mechfourier.models.backends import backend_of
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.spectra import SITE_NAMES

_MAPPED_CONTROLS = 2
_MAX_MODULUS = 1000
_MODULI = (2, 5, 10)
_EVERYWHERE = Point("all")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CausalMap(Result):
    """For each `period`, `site` and `layer`: accuracy and the rise in loss (`damage`) without it.

    Rows with the site "all" remove the period everywhere at once, and rows marked `control` are random other
    components. The real rows for "all" have the three controls of `Ablation`, in the same columns. So has the one
    module's row that does most damage: it is picked on some of the problems, and its p-value comes from the others.

    Attributes:
        residues: For the same rows, the share of the wrong numbers whose error has each residue.
        draws: Every draw of every control, each after its real condition on the same problems.
    """

    title = "Causal map"
    glossary: ClassVar = {
        **columns.GLOSSARY,
        **{f"accuracy_mod_{m}": ("share", f"The share of predictions that are right modulo {m}.") for m in _MODULI},
    }

    residues: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        real = self._named(self.table[~self.table["control"]]).sort_values("damage", ascending=False)
        everywhere, intact = real[real["site"] == "all"], f"Intact, {self.provenance['intact_accuracy']:.1%} are right."
        if self.draws.empty:
            left = ", ".join(f"{row.wave} leaves {row.accuracy:.1%}" for row in everywhere.head(8).itertuples())
            return f"{intact} Removed in every layer, {left}. No p-values were computed."
        findings = {f"{row.wave}, which leaves {row.accuracy:.1%}": row.p_value for row in everywhere.itertuples()}
        sentences = [intact, "Each wave was removed in every layer.", verdict(findings)]
        for row in real[(real["site"] != "all") & real["p_value"].notna()].itertuples():
            sentences.append("The most damaging removal from one module was tested on other problems.")
            sentences.append(verdict({f"{row.condition}, which leaves {row.accuracy:.1%}": row.p_value}))
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The rows that remove a period everywhere."""
        table = self.table[self.table["site"] == "all"].sort_values("damage", ascending=False)
        names = ["frequency"] if "frequency" in table else ["period", "component"]
        names += ["control", "accuracy", "loss", "damage", "leakage"]
        if not self.provenance.get("circular"):
            names += [f"accuracy_mod_{modulus}" for modulus in _MODULI]
        return columns.shown(table[table["component"].isin(self._mapped())], [*names, "p_value"])

    def _mapped(self) -> pd.Series:
        """The components that were removed module by module. The other controls would crowd a table or a figure."""
        return self.table["component"][self.table["site"] != "all"]

    def figure(self) -> Figure:
        table = self._named(self.table[self.table["site"] != "all"]).replace({"site": SITE_NAMES})
        table, title = table.astype({"layer": int}), "Rise in loss when one wave is removed from one module"
        return charts.heatmaps(table, "layer", "wave", "damage", facet="site", columns=3, log_from=1e-4, title=title)

    def figures(self) -> list[Figure]:
        figures = [self.figure()]
        if self.residues.query("site == 'all'")["share"].notna().any():
            figures.append(self.residue_figure())
        return figures if self.draws.empty else [*figures, self.control_figure()]

    def residue_figure(self) -> Figure:
        """Where the errors fall when a period is removed everywhere."""
        table = self.residues[self.residues["site"] == "all"]
        table = self._named(table[table["component"].isin(self._mapped())])
        labels = {"residue": f"error modulo {self.provenance['modulus']}", "share": "share of errors"}
        return charts.heatmaps(table, "residue", "wave", "share", labels=labels, title="Errors without each wave")

    def control_figure(self) -> Figure:
        """Each tested removal's rise in loss, in front of its controls' draws."""
        if self.draws.empty:
            raise InputError("This causal map holds no draws. Run it with controls=19.")
        real = self._named(self.table[self.table["p_value"].notna()]).sort_values("damage", ascending=False)
        title = "Rise in loss without one wave"
        return beside_draws(real, self._named(self.draws), "condition", "damage", label="rise in loss", title=title)

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        waves, conditions, periods = [], [], self.table["period"].unique()
        digits = 4 if len({f"{period:.4g}" for period in periods}) == len(periods) else 10
        for row in table.itertuples():
            wave = wave_name(self.provenance, row.period, digits)
            waves.append(f"{wave} (random)" if row.control is True else wave)
            conditions.append(wave if row.site == "all" else f"{wave} at {row.site} {row.layer}")
        return table.assign(wave=waves, condition=conditions)


class _Row(NamedTuple):
    frequency: float
    point: Point


class _Removals:
    """The removal of each real and each random wave, and the trials that are made of them."""

    def __init__(
        self, space: NumberSpace, real: list[float], held: maps.Held, points: tuple[Point, ...], draws: Draws
    ) -> None:
        self.real, self.random = real, [k for (k,) in other_components(space, [*real, *(held or [])], 1, draws)]
        self.maps: dict[float, LowRankMap] = {}
        self.unheld: list[float] = []
        for k in (*self.real, *self.random):
            others = held and maps.other_than(held, [k])
            if not maps.can_hold(space, [k], others):
                others = []
                self.unheld.append(k)
            self.maps[k] = maps.removal(space, [k], others)
        self._points, self._draws = points, draws

    def trial(self, row: _Row, *, controlled: bool) -> Trial:
        """Periods of equal rank share their random directions and components, which then run only once."""
        points = self._points if row.point == _EVERYWHERE else (row.point,)
        linear, draws = self.maps[row.frequency], self._draws

        def conditions(linears: list[LowRankMap]) -> list[Condition]:
            return [[Edit(points, Applied(each), "last")] for each in linears]

        edit = Edit(points, Applied(linear), "last")
        if not controlled or not draws.count:
            return Trial([edit])
        controls: dict[str, list[Condition]] = {
            "directions": conditions(random_removals(linear, draws)),
            "components": draws.once(points, lambda: conditions([self.maps[k] for k in self.random])),
            "push": [[push] for push in pushes(edit, draws)],
        }
        return Trial([edit], controls)

    def trials(self) -> dict[_Row, Trial]:
        trials = {}
        for k in self.maps:
            trials[_Row(k, _EVERYWHERE)] = self.trial(_Row(k, _EVERYWHERE), controlled=k in self.real)
            if k in self.real or k in self.random[:_MAPPED_CONTROLS]:
                trials |= {_Row(k, point): self.trial(_Row(k, point), controlled=False) for point in self._points}
        return trials


def causal_map(
    model: Any,
    problems: Problems,
    *,
    periods: Periods | None = None,
    components: Indices | None = None,
    hold: Periods | None = None,
    validation: Problems | None = None,
    sites: Sites = MODULES,
    layers: Indices | None = None,
    modulus: int | None = None,
    numbers: Numbers = None,
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> CausalMap:
    """Remove single periods, from each module in turn and from all at once, while the others are held fixed.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: The periods to remove, on the bins or between them. By default, those that track the answer.
        components: Waves to remove by index, which for a modular model is their frequency.
        hold: The periods that must not change. By default, the other removed ones and all that track the answer.
            With `[]`, each removal is the plain projection.
        validation: Other problems, on which the default periods are chosen. Without them, a part of `problems` is
            set aside for that, and is not scored.
        sites: One or several of "attn", "mlp" and "resid".
        layers: The layers to act in. By default, all.
        modulus: The errors are sorted by their residue modulo this. By default 10, or the size of a circle of residues.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets. Each random component has a row for its removal everywhere, and
            the first two are mapped module by module as well.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    if modulus is not None:
        check_count("modulus", modulus, 2, _MAX_MODULUS)
    check_control_examples(control_examples)
    backend, draws = backend_of(model), Draws(controls, seed)
    space = NumberSpace(backend, numbers, problems=problems)
    points = backend.points(present(backend, as_sites(sites)), layers)
    if modulus is None:
        modulus = space.cycle if space.spelling.ids else 10
    choice = choose_waves(backend, space, problems, periods, components, validation, seed)
    held = None if hold is None else as_list("hold", hold) and space.frequencies(hold)
    removals = _Removals(space, choice.frequencies, held, points, draws)
    evidence = weigh(choice.problems, removals.trials(), "Causal map", control_examples=control_examples)
    tests = [evidence]
    if controls and len(choice.problems) > 1:
        tests.append(_test_worst_module(choice.problems, evidence, removals, control_examples, seed))

    def labels(row: _Row, **more: bool) -> dict[str, Any]:
        wave = {"period": period_of(space, row.frequency), "component": row.frequency}
        return space.frequency_column(row.frequency) | wave | more | row.point._asdict()

    leakage = {k: maps.leakage(space, [k], linear) for k, linear in removals.maps.items()}
    moduli = [m for m in _MODULI if not space.spelling.ids or space.cycle % m == 0]
    rows, residues = [], []
    for row, scores in evidence.scores.items():
        label = labels(row, control=row.frequency not in removals.real)
        error = space.shortest(errors_of(choice.problems, scores))
        modular = {f"accuracy_mod_{m}": float((error % m == 0).double().mean()) for m in moduli}
        tested = columns.control_columns(tests[-1] if row in tests[-1].scores else evidence, row)
        rows.append(label | evidence.row(row) | modular | {"leakage": leakage[row.frequency]} | tested)
        counts = torch.bincount((error[error.isfinite() & (error != 0)] % modulus).long(), minlength=modulus).double()
        residues += [label | {"residue": r, "share": share} for r, share in enumerate((counts / counts.sum()).tolist())]
    drawn = pd.concat([test.draws_table(labels) for test in tests], ignore_index=True)
    made = provenance(
        **choice.facts(space),
        held=held and [period_of(space, k) for k in held],
        intact_accuracy=evidence.intact.accuracy,
        modulus=modulus,
        controls=controls,
        control_examples=len(evidence.rows),
        seed=seed,
    )
    notes = choice.notes + notes_in(space, choice.problems, evidence.intact) + evidence.notes()
    if removals.unheld:
        notes.append(
            f"{len(removals.unheld)} waves, such as {wave_name(made, space.cycle / removals.unheld[0])}, are read from "
            "almost the same directions as the held ones, and are removed without holding those."
        )
    return CausalMap(
        table=pd.DataFrame(rows).astype({"layer": "Int64"}),
        residues=pd.DataFrame(residues).astype({"layer": "Int64"}),
        draws=drawn.astype({"layer": "Int64"}) if len(drawn) else drawn,
        provenance=made,
        notes=notes,
    )


def _test_worst_module(
    problems: ProblemSet, mapped: Evidence, removals: _Removals, control_examples: int | None, seed: int
) -> Evidence:
    """Pick the most damaging removal from one module on some problems, and set it against its controls on others."""
    aside, rest = set_aside(len(problems), seed)
    candidates = [row for row in mapped.scores if row.point != _EVERYWHERE and row.frequency in removals.real]
    worst = max(candidates, key=lambda row: float(mapped.scores[row].loss[aside].sum()))
    others = problems.take([rest[place] for place in evenly_spaced(len(rest), control_examples)])
    return weigh(others, {worst: removals.trial(worst, controlled=True)}, "Worst module", control_examples=None)
