"""Scoring conditions, and then drawing their controls in rounds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mechfourier.core.edit import Condition, edits_in
from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL, evenly_spaced
from mechfourier.core.verdicts import UNDECIDED, Contest, draw_in_rounds, judged
from mechfourier.data.problems import Problems
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.scoring import INTACT, Scores, score
from mechfourier.evaluation.metrics import HARM, Metric, observer_of
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.patch_from import Patch, patch_from
from mechfourier.interventions.patching import steps_in
from mechfourier.study.evidence import USUAL_MEASURES, Evidence, change_in, mean_of
from mechfourier.study.trials import Binder, Steers, Trial, identity

Derive = Callable[[Any, Scores, Scores], Mapping[str, Any]]
_ROUNDING = 1e-5  # Batches of other shapes round differently, so an equal draw can seem to do a little less.
_SOURCE = "the source of a patch"


@dataclass
class Weighing:
    """One call of `Study.weigh`, whose arguments these are. `trials` are the conditions that the engine can run."""

    dataset: Dataset
    binder: Binder
    trials: dict[Any, Trial]
    controls: int | None
    control_examples: int | None
    metric: Metric | None
    observe: Mapping[str, Metric] | None
    derive: Derive | None
    baseline: Any
    seed: int
    label: str
    sizes: bool
    _raw: dict[Any, Scores] = field(default_factory=dict)
    _beside: dict[Any, Scores] = field(default_factory=dict)
    """The real conditions and the draws, on the rows that draws are scored on."""
    _drawn: dict[Any, dict[str, list[Scores]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rows = evenly_spaced(len(self.dataset), self.control_examples)
        self._is_whole = len(self._rows) == len(self.dataset)
        self._subset = self.dataset if self._is_whole else self.dataset.take(self._rows)
        self._draws = Draws(0, self.seed)
        self._real = {INTACT: [], **{name: self.binder.bind(trial.condition) for name, trial in self.trials.items()}}
        self._tested = [name for name, trial in self.trials.items() if self.controls != 0 and self._has_controls(trial)]
        self._known: dict[tuple[int, ...], tuple[Condition, Scores]] = {}

    def run(self, scored_apart: Mapping[Any, Scores], order: list[Any]) -> Evidence:
        """`scored_apart` holds the conditions with ordinary hooks, and `order` names all as the user did."""
        self._score_real()
        self._raw |= scored_apart
        scores = {name: self._derived(name, self._raw[name], self._raw) for name in (INTACT, *order)}
        baselines = {name: self._derived(name, self._raw[self.baseline], self._raw) for name in scores}
        self._aims = {name: self._aim(name, scores[name], baselines[name]) for name in order}
        contests = {name: self._contest(name, scores[name], baselines[name]) for name in self._tested}
        draw_in_rounds(contests, lambda names, count: self._draw(contests, names, count), self.controls)
        named = dict.fromkeys(["metric"] * (self.metric is not None) + [measure for measure, _ in self._aims.values()])
        measures = tuple(measure for measure in named if measure not in USUAL_MEASURES)
        facts = {"controls": self.controls, "control_examples": len(self._rows), "seed": self.seed}
        return Evidence(
            scores,
            contests,
            facts,
            _notes(contests),
            self.dataset.origin,
            baselines,
            measures,
            {name: self._draw_rows(name, measures) for name in self._drawn},
            {name: self._effect(name, scores[name], baselines[name]) for name in order},
        )

    # Running.

    def _scored(self, dataset: Dataset, conditions: Mapping[Any, Condition], label: str) -> dict[Any, Scores]:
        """Conditions that are the very same changes, to be judged by different measures, run once."""
        first: dict[tuple[int, ...], Any] = {}
        twins = {name: first.setdefault(identity(condition), name) for name, condition in conditions.items()}
        distinct = {name: conditions[name] for name in first.values()}
        metered = [name for name in distinct if self.sizes and name in self.trials]
        scores = score(dataset, distinct, label, observer_of(dataset, self.metric, self.observe), metered)
        return {name: scores[twin] for name, twin in twins.items()}

    def _has_controls(self, trial: Trial) -> bool:
        """Rounding, for one, is a cost to measure and has none."""
        if trial.controls is not True:
            return bool(trial.controls)
        changes = self.binder.bind(trial.condition)
        return bool(edits_in(changes) or self.binder.own_controls(trial.condition, self._draws))

    def _score_real(self) -> None:
        """A known number of draws on every row shares the real conditions' passes."""
        conditions, fresh = self._real | self._sources(), {}
        if self.controls and self._is_whole:
            self._planned = self._controls(self._tested, self.controls)
            fresh = self._unscored(self._planned)
        scores = self._scored(self.dataset, conditions | _named(fresh), self.label)
        self._raw = {name: scores[name] for name in conditions}
        self._beside = {name: own if self._is_whole else own.take(self._rows) for name, own in self._raw.items()}
        self._known = {identity(own): (own, self._beside[name]) for name, own in self._real.items()}
        self._keep(fresh, scores)

    def _controls(self, names: list[Any], count: int) -> dict[Any, dict[str, list[Condition]]]:
        """The draws that these conditions still lack."""
        self._draws = self._draws.up_to(count)
        made = {name: self.binder.controls(self.trials[name], self._draws) for name in names}
        return {
            name: {kind: own[len(self._drawn.get(name, {}).get(kind, ())) : count] for kind, own in controls.items()}
            for name, controls in made.items()
        }

    def _unscored(self, controls: Mapping[Any, Mapping[str, list[Condition]]]) -> dict[tuple[int, ...], Any]:
        """Each different draw once, with a name for messages."""
        fresh: dict[tuple[int, ...], Any] = {}
        taken = {*self._known, *map(identity, self._real.values())}
        for name, kinds in controls.items():
            for kind, own in kinds.items():
                for number, condition in enumerate(own, len(self._drawn.get(name, {}).get(kind, ()))):
                    if identity(condition) not in taken:
                        fresh.setdefault(identity(condition), ((name, kind, f"draw {number}"), condition))
        return fresh

    def _keep(self, fresh: Mapping[tuple[int, ...], Any], scores: Mapping[Any, Scores]) -> None:
        self._known |= {key: (condition, scores[name]) for key, (name, condition) in fresh.items()}

    def _draw(self, contests: Mapping[Any, Contest], names: list[Any], count: int) -> None:
        controls = self._planned if self.controls and self._is_whole else self._controls(names, count)
        if fresh := self._unscored(controls):
            # In half precision, other batches round so differently that a condition could beat every draw by that.
            again = {INTACT, self.baseline, *names} if self.dataset.backend.dtype.itemsize < 4 else set()
            real = {name: own for name, own in self._real.items() if name in again}
            scores = self._scored(self._subset, real | _named(fresh), f"{self.label}: {count} draws")
            self._beside |= {name: scores[name] for name in real}
            self._keep(fresh, scores)
        for name, kinds in controls.items():
            baseline, contest = self._derived(name, self._beside[self.baseline], self._beside), contests[name]
            contest.real = self._effect(name, self._derived(name, self._beside[name], self._beside), baseline)
            for kind, own in kinds.items():
                new = [self._derived(name, self._known[identity(draw)][1], self._beside) for draw in own]
                self._drawn.setdefault(name, {}).setdefault(kind, []).extend(new)
                contest.draws.setdefault(kind, []).extend(self._effect(name, draw, baseline) for draw in new)

    # What counts as an effect.

    def _steps(self, name: Any) -> list[Any]:
        return steps_in(self.trials[name].condition) if name in self.trials else []

    def _steering(self, name: Any) -> Steers | None:
        steps = [step for step in self._steps(name) if isinstance(step, Steers)]
        return steps[0] if len(steps) == 1 and isinstance(self.dataset, ProblemSet) else None

    def _source(self, name: Any) -> Problems | None:
        """The one source of a condition that only patches, if it can be run."""
        sources = [step.source if isinstance(step, Patch) else None for step in self._steps(name)]
        if sources and isinstance(sources[0], Problems) and all(source is sources[0] for source in sources):
            return sources[0] if isinstance(self.dataset, ProblemSet) else None
        return None

    def _sources(self) -> dict[Any, Condition]:
        """For each source, the condition under which the model answers as it does there."""
        wanted = [self._source(name) for name in self._tested if self.trials[name].direction is None]
        sources, last = {id(own): own for own in wanted if own is not None}, self.dataset.backend.n_layers - 1
        return {
            (_SOURCE, key): self.binder.bind(patch_from(own, sites="resid", layers=last))
            for key, own in sources.items()
        }

    def _derived(self, name: Any, scores: Scores, beside: Mapping[Any, Scores]) -> Scores:
        """Some scores with the measures that depend on which condition they are set against."""
        values = dict(self.derive(name, scores, beside[INTACT])) if self.derive else {}
        if "moved" not in values and (steering := self._steering(name)) is not None:
            values["moved"] = steering.follows(scores["predicted"], scores["answer"], self.dataset.spelling).double()  # type: ignore[attr-defined]
        totals = {key: values.pop(key) for key in ("loss", "count", "hits", "trials") if key in values}
        return replace(scores, **totals, others=scores.others | values)

    def _aim(self, name: Any, scores: Scores, baseline: Scores) -> tuple[str, str]:
        """A condition's measure and direction. Neither depends on what the condition did."""
        trial, steers = self.trials.get(name, Trial(())), self._steering(name) is not None
        measure = trial.measure or ("metric" if self.metric is not None else "moved" if steers else "loss")
        if measure not in (*USUAL_MEASURES, *scores.others):
            raise InputError(f"measure={measure!r} is not 'loss' or 'accuracy', and nothing observes or derives it.")
        if trial.direction is not None:
            return measure, trial.direction
        if (source := self._raw.get((_SOURCE, id(self._source(name))))) is not None:
            gap = mean_of(self._derived(name, source, self._raw), measure) - mean_of(baseline, measure)
            return measure, "either" if abs(gap) <= _tolerance(baseline, measure) else "rise" if gap > 0 else "fall"
        if any(isinstance(step, Patch) for step in self._steps(name)):
            return measure, "either"
        harm = {"loss": "rise", "accuracy": "fall", "moved": "rise"}
        if isinstance(self.metric, str):
            harm["metric"] = HARM[self.metric]
        return measure, harm.get(measure, "either")

    def _effect(self, name: Any, scores: Scores, baseline: Scores) -> float:
        measure, direction = self._aims[name]
        change = mean_of(scores, measure) - mean_of(baseline, measure)
        return {"rise": change, "fall": -change, "either": abs(change)}[direction]

    def _contest(self, name: Any, scores: Scores, baseline: Scores) -> Contest:
        measure, direction = self._aims[name]
        _, low, high = change_in(measure, scores, baseline)
        effect, tolerance = self._effect(name, scores, baseline), _tolerance(scores, measure)
        excludes_zero = (low > 0 and direction != "fall") or (high < 0 and direction != "rise")
        return Contest(effect, None if math.isnan(low) else excludes_zero and effect > tolerance, tolerance)

    def _draw_rows(self, name: Any, measures: tuple[str, ...]) -> list[dict[str, Any]]:
        baseline = self._derived(name, self._beside[self.baseline], self._beside)
        kinds = {"real": [self._derived(name, self._beside[name], self._beside)], **self._drawn[name]}
        rows = []
        for kind, own in kinds.items():
            for number, draw in enumerate(own):
                means = {measure: mean_of(draw, measure) for measure in (*USUAL_MEASURES, *measures)}
                changes = {f"{measure}_change": means[measure] - mean_of(baseline, measure) for measure in measures}
                rows.append({"control": kind, "draw": number, **means, "damage": draw.mean_loss - baseline.mean_loss})
                rows[-1] |= changes
        return rows


def _named(fresh: Mapping[tuple[int, ...], Any]) -> dict[Any, Condition]:
    return dict(fresh.values())


def _tolerance(scores: Scores, measure: str) -> float:
    return _ROUNDING * (abs(mean_of(scores, measure)) + 0.1)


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
