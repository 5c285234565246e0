"""Which periods the answer depends on, and where."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, Point, Sites, as_sites, edits_in
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.tables import concatenated, shown
from mechfourier.core.verdicts import UNTESTED, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.filters.ablation import LEAKAGE
from mechfourier.fourier.filters.bands import remove_periods
from mechfourier.fourier.filters.choice import choose_waves
from mechfourier.fourier.filters.filter import Filter, other_components
from mechfourier.fourier.space import NumberSpace, Periods, wave_name
from mechfourier.fourier.wording import removal_sentences
from mechfourier.interventions import MODULES
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.theme import SITE_NAMES
from mechfourier.study import CONTROL_EXAMPLES, INTACT, Evidence, Numbers, Study, Trial

_MAPPED_CONTROLS = 2
_MOST_TESTED = 8
_MAX_MODULUS = 1000
_MODULI = (2, 5, 10)
_EVERYWHERE = Point("all")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CausalMap(Result):
    """For each `period`, `site` and `layer`: accuracy and the rise in loss (`damage`) without it.

    The columns are a `Sweep`'s. Rows with the site "all" remove the period everywhere at once, and rows marked `random`
    are two other components. The real rows for "all" are tested against random components and a push. So is the one
    module's row that does most damage: it is picked on some of the problems, and its verdict comes from the others.

    Attributes:
        residues: For the same rows, the share of the wrong numbers whose error has each residue.
        draws: Every draw of every control, each after its real condition on the same problems.
    """

    title = "Causal map"
    glossary: ClassVar = {
        "leakage": LEAKAGE,
        **{f"accuracy_mod_{m}": ("share", f"The share of predictions that are right modulo {m}.") for m in _MODULI},
    }

    residues: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        real = self._named(self.table[~self.table["random"]]).sort_values("damage", ascending=False)
        everywhere, tested = real[real["site"] == "all"], real[(real["site"] != "all") & (real["verdict"] != UNTESTED)]
        worst = everywhere.iloc[0]
        sentences = [removal_sentences(f"{worst.wave} in every layer", worst)]
        sentences.append(verdict_sentences(dict(zip(everywhere["wave"], everywhere["verdict"], strict=True))))
        for row in tested.itertuples():
            sentences.append(
                f"Among single modules, removing {row.condition} costs most, and leaves {row.accuracy:.1%} right."
            )
            sentences.append(verdict_sentences({"that removal": row.verdict}))
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The rows that remove a period everywhere."""
        table = self.table[self.table["site"] == "all"].sort_values("damage", ascending=False)
        names = ["frequency"] if "frequency" in table else ["period", "component"]
        names += ["random", "accuracy", "loss", "damage", "leakage"]
        if not self.provenance.get("circular"):
            names += [f"accuracy_mod_{modulus}" for modulus in _MODULI]
        return shown(table, [*names, "q_value", "verdict"])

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
        table = self._named(self.residues[self.residues["site"] == "all"])
        labels = {"residue": f"error modulo {self.provenance['modulus']}", "share": "share of errors"}
        return charts.heatmaps(table, "residue", "wave", "share", labels=labels, title="Errors without each wave")

    def control_figure(self) -> Figure:
        """Each tested removal's rise in loss, in front of its controls' draws."""
        if self.draws.empty:
            raise InputError("This causal map holds no draws. Run it with controls=19.")
        real = self._named(self.table[self.table["verdict"] != UNTESTED]).sort_values("damage", ascending=False)
        title = "Rise in loss without one wave"
        return beside_draws(real, self._named(self.draws), "condition", "damage", title=title)

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        waves, conditions, periods = [], [], self.table["period"].unique()
        digits = 4 if len({f"{period:.4g}" for period in periods}) == len(periods) else 10
        for row in table.itertuples():
            wave = wave_name(self.provenance, row.period, digits)
            waves.append(f"{wave} (random)" if row.random is True else wave)
            conditions.append(wave if row.site == "all" else f"{wave} in {row.site} {row.layer}")
        return table.assign(wave=waves, condition=conditions)


class _Row(NamedTuple):
    frequency: float
    point: Point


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
    controls: int | None = None,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> CausalMap:
    """Remove single periods, from each module in turn and from all at once, while the others are spared.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: The periods to remove, on the bins or between them. By default, those that track the answer.
        components: Waves to remove by index, which for a modular model is their frequency.
        hold: Keep just these periods exactly as they are, as in `remove_periods`. With `[]`, each removal is the plain
            projection.
        validation: Other problems, on which the default periods are chosen. Without them, a part of `problems` is
            set aside for that, and is not scored.
        sites: One or several of "attn", "mlp" and "resid".
        layers: The layers to act in. By default, all.
        modulus: The errors are sorted by their residue modulo this. By default 10, or the size of a circle of residues.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given, and
            of the default periods only for the eight whose removal costs most on the problems that chose them.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    if modulus is not None:
        check_count("modulus", modulus, 2, _MAX_MODULUS)
    study, sites = Study(model, problems, numbers, seed=seed), as_sites(sites)
    space, options = NumberSpace(study), dict[str, Any](controls=controls, control_examples=control_examples)
    modulus = modulus or (space.cycle if space.spelling.ids else 10)
    choice = choose_waves(study, space, periods, components, validation)
    whole, study, real, notes = study, choice.study, choice.frequencies, list(choice.notes)
    random = [k for (k,) in other_components(space, real, 1, study.draws(0 if controls == 0 else _MAPPED_CONTROLS))]

    def removal(k: float, sites: Sites = sites, layers: Indices | None = layers) -> Filter:
        return remove_periods(space.period_of(k), hold=hold, sites=sites, layers=layers)._within(space, real)

    def labels(row: Any) -> dict[str, Any]:
        k, point = _Row(real[0], _EVERYWHERE) if row == INTACT else row
        return space.wave_columns(k) | {"component": k, "random": k in random} | point._asdict()

    trials, to_test = {}, real
    if controls is None and choice.facts["chosen_on"] and len(real) > _MOST_TESTED:
        surveying = whole.split(validation)[0].at_most(control_examples)
        to_test = surveying.weigh({k: removal(k) for k in real}, controls=0, label="Waves").strongest()[:_MOST_TESTED]
        notes.append(f"The {_MOST_TESTED} waves that cost most on other problems are tested. Give periods= for others.")
    for k in (*real, *random):
        (edit,) = edits_in(study.bind(everywhere := removal(k)))
        trials[_Row(k, _EVERYWHERE)] = Trial(everywhere, controls=k in to_test)
        trials |= {_Row(k, point): Trial(replace(edit, points=(point,)), controls=False) for point in edit.points}
    evidence = study.weigh(trials, label="Causal map", **options)
    table, draws = evidence.table(labels)[1:].reset_index(drop=True), [evidence.draws(labels)]
    if controls != 0 and len(set(map(tuple, study.token_ids))) > 1:
        choosing, testing = study.split()
        worst = _worst_module(evidence, real, torch.isin(torch.tensor(study.examples), torch.tensor(choosing.examples)))
        alone = {worst: removal(worst.frequency, *worst.point)}
        tested = testing.at_most(control_examples).weigh(alone, label="Worst module", **options)
        verdict = tested.table().loc[1, "control":]
        table.loc[list(trials).index(worst), verdict.index] = verdict
        draws.append(tested.draws(labels))

    leakage = {k: removal(k)._rank_and_leakage(space)[1] for k in (*real, *random)}
    errors = [space.shortest(evidence.scores[row]["predicted"] - evidence.scores[row]["answer"]) for row in trials]
    for m in (m for m in _MODULI if not space.spelling.ids or space.cycle % m == 0):
        table[f"accuracy_mod_{m}"] = [float((error % m == 0).double().mean()) for error in errors]
    residues = [
        labels(row) | {"residue": residue, "share": share}
        for row, error in zip(trials, errors, strict=True)
        for residue, share in enumerate(_shares_by_residue(error, modulus))
    ]
    facts = {"held": hold, "intact_accuracy": evidence.scores[INTACT].accuracy, "modulus": modulus}
    return CausalMap(
        table=table.assign(leakage=[leakage[row.frequency] for row in trials]).astype({"layer": "Int64"}),
        residues=pd.DataFrame(residues).astype({"layer": "Int64"}),
        draws=concatenated(*draws).astype({"layer": "Int64"}),
        provenance=provenance(**evidence.provenance | choice.facts | facts),
        notes=notes + evidence.notes,
    )


def _worst_module(mapped: Evidence, real: list[float], chooses: Tensor) -> _Row:
    rows = [row for row in list(mapped.scores)[1:] if row.point != _EVERYWHERE and row.frequency in real]
    return max(rows, key=lambda row: float(mapped.scores[row].loss[chooses].sum()))


def _shares_by_residue(error: Tensor, modulus: int) -> list[float]:
    counts = torch.bincount((error[error.isfinite() & (error != 0)] % modulus).long(), minlength=modulus).double()
    return (counts / counts.sum()).tolist()
