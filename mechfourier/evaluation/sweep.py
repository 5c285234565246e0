"""`mf.sweep`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import edits_in
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.dataset import Dataset, Observer
from mechfourier.engine.losses import UNLABELLED
from mechfourier.engine.scoring import INTACT, Scores, dataset_for, notes_on, position_notes, score
from mechfourier.evaluation.evidence import (
    CONTROL_EXAMPLES,
    Evidence,
    check_control_examples,
    trial_of,
    weigh,
)
from mechfourier.evaluation.metrics import Metric, metric_observer
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.interventions.patching import check_hook, patched, steps_in
from mechfourier.models.backends import backend_of
from mechfourier.models.record import active_edits, settled, writing_numbers
from mechfourier.plots.evidence import beside_draws


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep(Result):
    """One row for each `condition`, "intact" first: its `accuracy` and `loss`, and their paired changes.

    `p_value` is the largest over the condition's controls. `control` names that hardest one, and `control_loss` and
    `control_accuracy` are the mean of its draws, with their range. Draws are scored on a subset of the examples, so
    compare them with the rows "real" of `draws`.

    Attributes:
        draws: Every draw of every control, each after its real condition on the same examples.
    """

    title = "Sweep"
    glossary: ClassVar = {
        "control": ("label", "The kind of random change that comes closest to doing as much."),
        "control_accuracy": ("share", "The mean accuracy of that control's draws."),
        "control_loss": ("number", "The mean loss of that control's draws."),
        "metric": ("number", "The mean of your own metric."),
        "metric_change": ("change", "Its change from the intact model, on the same data."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, rest = self.table.iloc[0], self.table.iloc[1:].sort_values("damage", ascending=False)
        worst = rest.iloc[0]
        return (
            f"{verdict(dict(zip(rest['condition'].map(str), rest['p_value'], strict=True)))} The loss is "
            f"{intact.loss:.3g} intact, and is highest, at {worst.loss:.3g}, under {worst.condition!r}."
        )

    def overview(self) -> pd.DataFrame:
        """The table without the ranges of the draws, which the figure shows, and without any empty column."""
        shown = self.table.drop(columns=[name for name in self.table if name.endswith(("_min", "_max"))])
        if len(self.draws):
            return shown
        return shown.drop(columns=["control", "control_accuracy", "control_loss", "p_value"])

    def figure(self) -> Figure:
        return beside_draws(
            self.table.iloc[1:], self.draws, "condition", "damage", label="rise in loss", title=self.title
        )


def sweep(
    model: Any,
    data: Any,
    conditions: Mapping[Any, Any],
    *,
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    metric: Metric | None = None,
    numbers: Numbers = None,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Sweep:
    """Score a model under each of some conditions, beside the random controls that each has to beat.

    Conditions share passes, prefixes and the layers before their first change, so many cost far less than as many
    calls of `evaluate`. They all act on top of whatever `patched` has made active.

    Args:
        model: A TransformerLens model.
        data: Anything that `evaluate` takes.
        conditions: Maps each name to an intervention, or to a list of them that apply together. A list may also hold
            ordinary `(hook name, function)` pairs; that condition then runs by itself, and has no controls.
        controls: How many draws each control gets. 19 are the fewest that can give a p-value of 0.05. Each costs what a
            condition does, so survey many conditions with 0, and test the few that stand out on other data.
        control_examples: The draws are scored on this many evenly spaced examples, at least 64. None uses all.
        metric: A function as in `evaluate`. Its mean and its paired change become columns.
        numbers: For problems, the number space of the answers and of every filter that names none. By default, the
            filters' own.
        sample: For texts, images and audio, use this many pieces, drawn at random.
        max_tokens: Texts are split into pieces of at most this length, as in `evaluate`.
        seed: Fixes the controls, the sample and the masks.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    check_control_examples(control_examples)
    steps = _listed(model, conditions)
    hooked = [name for name, own in steps.items() if not all(isinstance(step, Intervention) for step in own)]
    given = settled(backend, numbers) if numbers is not None and isinstance(data, Problems) else None
    with writing_numbers(backend, given):
        bound = {
            name: trial_of(backend, _interventions(own), Draws(0) if name in hooked else draws)
            for name, own in steps.items()
        }
    trials = {name: trial for name, trial in bound.items() if name not in hooked}
    edits = tuple(edit for trial in bound.values() for edit in edits_in(trial.condition))
    if isinstance(data, Problems):
        numbers = settled(backend, given, edits)
    dataset = dataset_for(backend, data, numbers=numbers, sample=sample, max_tokens=max_tokens, seed=seed)
    if hooked and dataset.objective in UNLABELLED:
        raise InputError("Without labels, a sweep compares interventions only. Score ordinary hooks with mf.evaluate.")
    observe, facts = metric_observer(dataset, metric), dataset.facts()
    notes = position_notes(dataset, [*active_edits(backend), *edits])
    evidence = weigh(dataset, trials, "Sweep", control_examples=control_examples, observe=observe)
    for name in hooked:
        evidence.scores[name], evidence.draws[name] = _score_hooked(dataset, steps[name], given, observe), {}
    table = pd.DataFrame([_row(evidence, name, metric) for name in (INTACT, *steps)])
    notes += notes_on(dataset, evidence.intact, competence=not facts["active"]) + evidence.notes()
    described = {str(name): [_label(step) for step in own] for name, own in steps.items()}
    facts |= {
        "objective": dataset.objective,
        "controls": controls,
        "control_examples": len(evidence.rows),
        "seed": seed,
    }
    return Sweep(
        table=table, draws=evidence.draws_table(), provenance=provenance(**facts, conditions=described), notes=notes
    )


def _listed(model: Any, conditions: Any) -> dict[Any, list[Any]]:
    if not isinstance(conditions, Mapping) or not conditions:
        raise InputError("conditions= must map names to interventions, such as {'no parity': mf.remove_periods(2)}.")
    if INTACT in conditions:
        raise InputError(f"The condition {INTACT!r} is always the first row. Leave it out, or give yours another name.")
    steps = {name: steps_in(given) for name, given in conditions.items()}
    for own in steps.values():
        for step in own:
            if not isinstance(step, Intervention):
                check_hook(model, step, "sweep")
    return steps


def _interventions(steps: list[Any]) -> list[Intervention]:
    return [step for step in steps if isinstance(step, Intervention)]


def _score_hooked(dataset: Dataset, steps: list[Any], numbers: Spelling | None, observe: Observer | None) -> Scores:
    with writing_numbers(dataset.backend, numbers), patched(dataset.backend.model, steps):
        return score(dataset, {INTACT: ()}, "Sweep", observe)[INTACT]


def _row(evidence: Evidence, name: Any, metric: Metric | None) -> dict[str, Any]:
    row: dict[str, Any] = {"condition": name, **evidence.row(name)}
    if metric is not None:
        scores = evidence.scores.get(name, evidence.intact)
        row |= ratio_columns("metric", scores["metric"], scores.count)
        row |= ratio_columns("metric_change", scores["metric"] - evidence.intact["metric"], scores.count)
    hardest = evidence.hardest_control(name)
    return row | {
        "control": hardest or "",
        **evidence.control_columns(name, hardest),
        "p_value": evidence.p_value(name),
    }


def _label(step: Any) -> str:
    return repr(step) if isinstance(step, Intervention) else f"hook on {step[0]}"
