"""Scoring conditions, and then drawing their controls in rounds."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from mechfourier.core.edit import Condition, edits_in
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.stats import LEVEL, evenly_spaced
from mechfourier.core.verdicts import UNDECIDED, Contest, check_controls, draw_in_rounds, judged
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.losses import UNLABELLED
from mechfourier.engine.reuse import reusing
from mechfourier.engine.scoring import INTACT, Scores, notes_on, score
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.patch_from import patch_from
from mechfourier.interventions.patching import patched, steps_in
from mechfourier.study.aims import Aim, Derive, source_of, steering_in, with_values
from mechfourier.study.evidence import USUAL_MEASURES, Evidence, mean_of
from mechfourier.study.metrics import Metric, needs_intact, observer_of
from mechfourier.study.rows import Rows
from mechfourier.study.trials import Binder, Trial, identity, is_change

CONTROL_EXAMPLES = 64
"""Draws are scored on this many evenly spaced examples, and the real condition is ranked on the same ones."""
_SOURCE = "the source of a patch"
Controls = dict[Any, dict[str, list[Condition]]]
"""For each condition and kind of control, its draws."""


@dataclass(frozen=True)
class Asked:
    """The options of `Study.weigh`."""

    controls: int | None
    control_examples: int | None
    metric: Metric | None
    observe: Mapping[str, Metric]
    derive: Derive | None
    baseline: Any
    sizes: bool
    label: str

    def __post_init__(self) -> None:
        check_controls(self.controls)
        if self.control_examples is not None:
            check_count("control_examples", self.control_examples, CONTROL_EXAMPLES)


class Weighing:
    """One call of `Study.weigh`. Conditions are scored on every row, and draws on a subset of the rows."""

    def __init__(self, rows: Rows, trials: dict[Any, Trial], asked: Asked) -> None:
        if asked.baseline not in (INTACT, *trials):
            raise InputError(f"baseline={asked.baseline!r} is not one of the conditions.")
        self._trials, self._asked = {INTACT: Trial([], controls=False), **trials}, asked
        self._binder, self._draws = Binder(rows.backend), Draws(0, rows.seed)
        steps = {name: steps_in(trial.condition) for name, trial in self._trials.items()}
        self._hooked = {name: own for name, own in steps.items() if not all(map(is_change, own))}
        bound = {name: self._binder.bind(list(filter(is_change, own))) for name, own in steps.items()}
        self._real = {name: changes for name, changes in bound.items() if name not in self._hooked}
        self._tested = [name for name in self._real if asked.controls != 0 and self._has_controls(name)]
        self._dataset = rows.dataset(bound.values())
        self._rows = evenly_spaced(len(self._dataset), asked.control_examples)
        self._is_whole = len(self._rows) == len(self._dataset)
        self._facts = rows.facts(self._dataset) | {"objective": self._dataset.objective}
        self._facts |= {"controls": asked.controls, "control_examples": len(self._rows)}
        # The scores of the real conditions on every row; and of those and the draws on the subset, by their changes.
        self._scores: dict[Any, Scores] = {}
        self._beside: dict[tuple[int, ...], Scores] = {}
        self._measured: dict[tuple[Any, tuple[int, ...]], Scores] = {}
        self._planned: Controls = {}
        self._drawn: Controls = {}
        self._aims: dict[Any, Aim] = {}
        self._contests: dict[Any, Contest] = {}

    def run(self) -> Evidence:
        # Each round meets the same batches, and if the draws take every row, so do the real conditions.
        with reusing() if self._tested and self._is_whole else nullcontext():
            self._score_real()
            with reusing():
                return self._evidence()

    def _evidence(self) -> Evidence:
        scores = {name: self._derived(name, self._scores[name], self._scores[INTACT]) for name in self._trials}
        baselines = {name: self._against(name, self._asked.baseline) for name in self._trials}
        for name, trial in list(self._trials.items())[1:]:
            source = self._against(name, key) if (key := (_SOURCE, id(source_of(trial)))) in self._scores else None
            self._aims[name] = Aim.of(trial, self._asked.metric, baselines[name], source)
        self._contests = {name: self._aims[name].contest(scores[name], baselines[name]) for name in self._tested}
        draw_in_rounds(self._contests, self._draw, self._asked.controls)
        named = ["metric"] * (self._asked.metric is not None) + [aim.measure for aim in self._aims.values()]
        measures = tuple(measure for measure in dict.fromkeys(named) if measure not in USUAL_MEASURES)
        notes = notes_on(self._dataset, scores[INTACT], competence=not self._facts["active"]) + _notes(self._contests)
        return Evidence(
            scores,
            self._contests,
            self._facts,
            list(dict.fromkeys(notes)),
            self._dataset.origin,
            baselines,
            measures,
            {name: self._draw_rows(name, measures) for name in self._drawn},
            {name: aim.effect(scores[name], baselines[name]) for name, aim in self._aims.items()},
        )

    def _has_controls(self, name: Any) -> bool:
        """Rounding, for one, is a cost to measure and has none."""
        if (trial := self._trials[name]).controls is not True:
            return bool(trial.controls)
        return bool(edits_in(self._real[name]) or self._binder.own_controls(trial.condition, self._draws))

    # The real conditions.

    def _score_real(self) -> None:
        """A known number of draws on every row shares the real conditions' passes."""
        self._scores = {name: self._score_hooked(steps) for name, steps in self._hooked.items()}
        if self._asked.controls and self._is_whole:
            self._planned = self._more_draws(self._tested, self._asked.controls)
        conditions = self._real | self._sources() | self._by_name(self._planned)
        self._scores |= self._scored(self._dataset, conditions, self._asked.label)
        for name, changes in conditions.items():
            self._beside[identity(changes)] = (
                self._scores[name] if self._is_whole else self._scores[name].take(self._rows)
            )

    def _scored(self, dataset: Dataset, conditions: Mapping[Any, Condition], label: str) -> dict[Any, Scores]:
        """Conditions that are the very same changes run once."""
        first: dict[tuple[int, ...], Any] = {}
        twins = {name: first.setdefault(identity(condition), name) for name, condition in conditions.items()}
        distinct = {name: conditions[name] for name in first.values()}
        metered = [name for name in distinct if self._asked.sizes and self._real.get(name)]
        observer = observer_of(dataset, self._asked.metric, self._asked.observe)
        scores = score(dataset, distinct, label, observer, metered)
        return {name: scores[twin] for name, twin in twins.items()}

    def _score_hooked(self, steps: list[Any]) -> Scores:
        dataset, metric, observe = self._dataset, self._asked.metric, self._asked.observe
        if dataset.objective in UNLABELLED:
            raise InputError("Without labels, a sweep compares interventions only. Score hooks with mf.evaluate.")
        if self._facts["active"] and any(map(needs_intact, [metric, *observe.values()])):
            raise InputError("Inside mf.patched, a hook cannot be set against the intact logits. Sweep outside it.")
        with patched(dataset.backend.model, steps):
            return score(dataset, {INTACT: ()}, "Sweep", observer_of(dataset, metric, observe, bare=True))[INTACT]

    def _sources(self) -> dict[Any, Condition]:
        """For each patch's source, the condition under which the model answers as it does there."""
        if not isinstance(self._dataset, ProblemSet):
            return {}
        wanted = [source_of(self._trials[name]) for name in self._tested if self._trials[name].direction is None]
        sources, last = {id(own): own for own in wanted if own is not None}, self._dataset.backend.n_layers - 1
        patches = {(_SOURCE, key): patch_from(own, sites="resid", layers=last) for key, own in sources.items()}
        return {name: self._binder.bind(patch) for name, patch in patches.items()}

    # Their draws.

    def _more_draws(self, names: list[Any], count: int) -> Controls:
        """The draws that these conditions still lack."""
        self._draws = self._draws.up_to(count)
        made = {name: self._binder.controls(self._trials[name], self._draws) for name in names}
        return {
            name: {kind: own[len(self._drawn.get(name, {}).get(kind, ())) : count] for kind, own in controls.items()}
            for name, controls in made.items()
        }

    def _by_name(self, controls: Controls) -> dict[Any, Condition]:
        """The draws that have no scores yet, each with a name for messages."""
        return {
            (name, kind, f"draw {number}"): draw
            for name, kinds in controls.items()
            for kind, own in kinds.items()
            for number, draw in enumerate(own, len(self._drawn.get(name, {}).get(kind, ())))
            if identity(draw) not in self._beside
        }

    def _draw(self, names: list[Any], count: int) -> None:
        controls = self._planned or self._more_draws(names, count)
        if conditions := self._by_name(controls):
            # In half precision, other batches round so differently that a condition could beat every draw by that.
            if self._dataset.backend.dtype.itemsize < 4:
                conditions = {name: self._real[name] for name in (INTACT, self._asked.baseline, *names)} | conditions
            scores = self._scored(self._dataset.take(self._rows), conditions, f"{self._asked.label}: {count} draws")
            self._beside |= {identity(conditions[name]): own for name, own in scores.items()}
            self._measured.clear()
        for name, kinds in controls.items():
            aim, contest = self._aims[name], self._contests[name]
            baseline = self._on_subset(name, self._real[self._asked.baseline])
            contest.real = aim.effect(self._on_subset(name, self._real[name]), baseline)
            for kind, own in kinds.items():
                self._drawn.setdefault(name, {}).setdefault(kind, []).extend(own)
                effects = [aim.effect(self._on_subset(name, draw), baseline) for draw in own]
                contest.draws.setdefault(kind, []).extend(effects)

    def _draw_rows(self, name: Any, measures: tuple[str, ...]) -> list[dict[str, Any]]:
        baseline, rows = self._on_subset(name, self._real[self._asked.baseline]), []
        real: dict[str, list[Condition]] = {"real": [self._real[name]]}
        for kind, own in (real | self._drawn[name]).items():
            for number, draw in enumerate(own):
                scores = self._on_subset(name, draw)
                means = {measure: mean_of(scores, measure) for measure in (*USUAL_MEASURES, *measures)}
                changes = {f"{measure}_change": means[measure] - mean_of(baseline, measure) for measure in measures}
                damage = scores.mean_loss - baseline.mean_loss
                rows.append({"control": kind, "draw": number, **means, "damage": damage, **changes})
        return rows

    # Scores as one condition measures them.

    def _against(self, name: Any, other: Any) -> Scores:
        return self._derived(name, self._scores[other], self._scores[INTACT])

    def _on_subset(self, name: Any, changes: Condition) -> Scores:
        if (key := (name, identity(changes))) not in self._measured:
            self._measured[key] = self._derived(name, self._beside[key[1]], self._beside[()])
        return self._measured[key]

    def _derived(self, name: Any, scores: Scores, intact: Scores) -> Scores:
        values = dict(self._asked.derive(name, scores, intact)) if self._asked.derive else {}
        steering = steering_in(self._trials[name])
        if steering is not None and "moved" not in values and isinstance(self._dataset, ProblemSet):
            values["moved"] = steering.follows(scores["predicted"], scores["answer"], self._dataset.spelling).double()
        return with_values(scores, values)


def _notes(contests: Mapping[Any, Contest]) -> list[str]:
    """Says why a verdict is undecided."""
    open_ones = [contests[name] for name, columns in judged(contests).items() if columns["verdict"] == UNDECIDED]
    notes = ["One example gives no interval, and so no verdict."] * any(own.clear is None for own in open_ones)
    if fewest := min((own.fewest_draws() for own in open_ones if own.clear), default=0):
        notes.append(
            f"A control has only {fewest} different draws, so its p-value cannot be below {1 / (1 + fewest):.2g}. One "
            f"finding among {len(contests)} conditions needs {LEVEL / len(contests):.2g}."
        )
    return notes
