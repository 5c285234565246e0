"""Scoring conditions beside their controls: every analysis gets its draws, p-values and paired intervals here."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from mechfourier.core.edit import Change, Condition
from mechfourier.core.errors import check_count
from mechfourier.core.stats import LEVEL, evenly_spaced, p_value
from mechfourier.engine.dataset import Dataset, Observer
from mechfourier.engine.scoring import INTACT, Scores, mean_of, score
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend
from mechfourier.models.hooks import attached
from mechfourier.models.record import claimed

CONTROL_EXAMPLES = 64
"""Draws are scored on this many evenly spaced examples, and the real condition is ranked on the same ones."""
_ROUNDING = 1e-5  # Batches of other shapes round differently, so an equal draw can seem to do a little less.

Effect = Callable[[Hashable, Scores, Dataset], float]
"""How much a condition, or one of its draws, does: from the condition's name, some scores and their rows."""


@dataclass(frozen=True)
class Trial:
    """A condition, and for each kind of control its random draws."""

    condition: Condition
    controls: Mapping[str, Sequence[Condition]] = field(default_factory=dict)


def trial_of(backend: Backend, interventions: Sequence[Intervention], draws: Draws) -> Trial:
    """Interventions that apply together, with the controls that they make for themselves.

    In each draw every one of them is replaced: by its own control of that kind, or else by its last kind.
    """
    changes = _bound_in_turn(backend, interventions)
    if not draws.count:
        return Trial(changes)
    # Two removals of different directions need different random ones, or the control would remove half as many.
    actions = [each._describe() for each in interventions]
    made: list[Controls] = [
        each._controls(backend, change, draws.apart(actions.index(action)))
        for each, change, action in zip(interventions, changes, actions, strict=True)
    ]
    controls = {}
    for kind in dict.fromkeys(kind for own in made for kind in own):
        columns = [
            own.get(kind, list(own.values())[-1]) if own else [change] * draws.count
            for own, change in zip(made, changes, strict=True)
        ]
        controls[kind] = [list(draw) for draw in zip(*columns, strict=False)]
    return Trial(changes, controls)


def _bound_in_turn(backend: Backend, interventions: Sequence[Intervention]) -> list[Change]:
    """As `patched` binds them: each in the number space of those before it."""
    if not interventions:
        return []
    first = interventions[0]._bind(backend)
    if len(interventions) == 1:
        return [first]
    with claimed(backend), attached(backend, [first]):
        return [first, *_bound_in_turn(backend, interventions[1:])]


def _by_loss(_name: Hashable, scores: Scores, _dataset: Dataset) -> float:
    return scores.mean_loss


@dataclass(frozen=True)
class Evidence:
    """The scores of some trials.

    Attributes:
        intact: The model as it stands, on every row.
        scores: Each real condition, on every row.
        draws: For each condition and kind of control, the scores of its draws on `rows`.
        rows: The rows that the draws were scored on.
        subset: Those rows as a dataset.
        effect: What draws and real conditions are ranked by.
        rescored: Real conditions, and the intact model, that were run again beside the draws.
    """

    intact: Scores
    scores: dict[Any, Scores]
    draws: dict[Any, dict[str, list[Scores]]]
    rows: list[int]
    subset: Dataset
    effect: Effect = _by_loss
    rescored: dict[Any, Scores] = field(default_factory=dict)

    def on_subset(self, name: Hashable) -> Scores:
        """A real condition, or "intact", on the rows that the draws were scored on."""
        if name in self.rescored:
            return self.rescored[name]
        return (self.intact if name == INTACT else self.scores[name]).take(self.rows)

    def p_values(self, name: Hashable) -> dict[str, float]:
        """One for each kind of control. The real condition is ranked on the rows that the draws were scored on."""
        if not self.draws.get(name):
            return {}
        real = self.effect(name, self.on_subset(name), self.subset)
        tolerance = _ROUNDING * (abs(real) + 0.1)
        effects = {kind: [self.effect(name, d, self.subset) for d in own] for kind, own in self.draws[name].items()}
        return {kind: p_value(real, values, tolerance) for kind, values in effects.items()}

    def p_value(self, name: Hashable) -> float:
        """The largest of a condition's p-values, or NaN if it has no controls."""
        return max(self.p_values(name).values(), default=math.nan)

    def survives(self, name: Hashable) -> bool:
        return self.p_value(name) <= LEVEL

    def control_columns(self, name: Hashable, kind: str | None, prefix: str = "control") -> dict[str, float]:
        """One control's mean accuracy and loss, each with the range of its draws. All are NaN without any draw."""
        own, columns = self.draws.get(name, {}).get(kind or "", []), dict[str, float]()
        for measure, values in (("accuracy", [d.accuracy for d in own]), ("loss", [d.mean_loss for d in own])):
            series = pd.Series(values, dtype=float)
            stem = f"{prefix}_{measure}"
            columns |= {stem: series.mean(), f"{stem}_min": series.min(), f"{stem}_max": series.max()}
        return columns

    def hardest_control(self, name: Hashable) -> str | None:
        """The kind with the largest p-value; among equals, the one whose draws do most."""
        p_values = self.p_values(name)

        def strength(kind: str) -> tuple[float, float]:
            return p_values[kind], max(self.effect(name, draw, self.subset) for draw in self.draws[name][kind])

        return max(p_values, key=strength, default=None)

    def row(self, name: Hashable) -> dict[str, float]:
        """A condition's accuracy and loss, and their paired changes, all with intervals."""
        scores = self.intact if name == INTACT else self.scores[name]
        return scores.columns() | scores.change_columns(self.intact)

    def draws_table(self, labels: Callable[[Any], dict[str, Any]] = lambda name: {"condition": name}) -> pd.DataFrame:
        """Every draw, after the real condition on the same rows, whose `control` is "real".

        `labels` gives the columns that name a condition.
        """
        rows = []
        intact = self.on_subset(INTACT).mean_loss
        for name, controls in self.draws.items():
            real = {"real": [self.on_subset(name)]} if controls else {}
            for kind, draws in (real | controls).items():
                for number, draw in enumerate(draws):
                    row = {"control": kind, "draw": number, "accuracy": draw.accuracy, "loss": draw.mean_loss}
                    row["damage"] = draw.mean_loss - intact
                    if self.effect is not _by_loss:
                        row["effect"] = self.effect(name, draw, self.subset)
                    rows.append(labels(name) | row)
        return pd.DataFrame(rows)

    def notes(self) -> list[str]:
        """Says where there were too few draws for any finding to survive."""
        fewest = min((len(own) for controls in self.draws.values() for own in controls.values()), default=0)
        if not fewest or 1 / (1 + fewest) <= LEVEL:
            return []
        return [f"A control has only {fewest} different draws, so its p-value cannot be below {1 / (1 + fewest):.2g}."]


def removal_table(evidence: Evidence, name: str, kind: str) -> pd.DataFrame:
    """Three rows, by what is `removed`: "none", the real condition, and the mean and range of its "random" draws."""
    random: dict[str, Any] = {"removed": "random"}
    if draws := evidence.draws[name].get(kind):
        mean, ranges = mean_of(draws), evidence.control_columns(name, kind)
        random |= mean.columns() | mean.damage_columns(evidence.on_subset(INTACT))
        random |= {column.removeprefix("control_"): value for column, value in ranges.items()}
    real = {"removed": name, **evidence.row(name), "p_value": evidence.p_value(name)}
    return pd.DataFrame([{"removed": "none", **evidence.row(INTACT)}, real, random])


def check_control_examples(control_examples: int | None) -> None:
    if control_examples is not None:
        check_count("control_examples", control_examples, CONTROL_EXAMPLES)


def weigh(
    dataset: Dataset,
    trials: Mapping[Any, Trial],
    description: str,
    *,
    control_examples: int | None = CONTROL_EXAMPLES,
    observe: Observer | None = None,
    effect: Effect = _by_loss,
) -> Evidence:
    """Score the intact model and each trial on every row, and the trials' draws on `control_examples` of them.

    A trial's name may be any hashable value but "intact". A draw that is the same object as another draw, or as a
    trial's own condition, is run only once.
    """
    check_control_examples(control_examples)
    rows = evenly_spaced(len(dataset), control_examples)
    subset = dataset if len(rows) == len(dataset) else dataset.take(rows)
    real: dict[Any, Condition] = {INTACT: (), **{name: trial.condition for name, trial in trials.items()}}
    drawn: dict[Any, Condition] = {
        (name, kind, f"draw {number}"): condition
        for name, trial in trials.items()
        for kind, conditions in trial.controls.items()
        for number, condition in enumerate(conditions)
    }
    first_name: dict[int, Any] = {}
    for name, condition in (real | drawn).items():
        first_name.setdefault(id(condition), name)
    fresh = {key: condition for key, condition in drawn.items() if first_name[id(condition)] == key}
    again: dict[Any, Condition] = {}
    if subset is dataset or not fresh:
        scores = score(dataset, real | fresh, description, observe)
    else:
        # In half precision, other batches round so differently that a condition could beat every draw by that alone.
        if dataset.backend.dtype.itemsize < 4:
            again = {name: own for name, own in real.items() if name == INTACT or trials[name].controls}
        scores = score(dataset, real, description, observe)
        beside = score(subset, again | fresh, f"{description}: controls", observe)
        scores |= {key: beside[key] for key in fresh}
    draws: dict[Any, dict[str, list[Scores]]] = {name: {} for name in trials}
    rescored = {name: beside[name] for name in again}
    evidence = Evidence(scores[INTACT], {name: scores[name] for name in trials}, draws, rows, subset, effect, rescored)
    for (name, kind, _), condition in drawn.items():
        source = first_name[id(condition)]
        draws[name].setdefault(kind, []).append(evidence.on_subset(source) if source in real else scores[source])
    return evidence
