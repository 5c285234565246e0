"""What counts as a condition's effect: which measure, and which way it should move."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mechfourier.core.errors import InputError
from mechfourier.core.verdicts import Contest
from mechfourier.data.problems import Problems
from mechfourier.engine.scoring import Scores
from mechfourier.interventions.patch_from import Patch
from mechfourier.interventions.patching import steps_in
from mechfourier.study.evidence import USUAL_MEASURES, change_in, mean_of
from mechfourier.study.metrics import HARM, Metric
from mechfourier.study.trials import Steers, Trial

Derive = Callable[[Any, Scores, Scores], Mapping[str, Any]]
_ROUNDING = 1e-5  # Batches of other shapes round differently, so an equal draw can seem to do a little less.


@dataclass(frozen=True)
class Aim:
    """A measure and a direction. Neither depends on what the condition did."""

    measure: str
    direction: str

    @classmethod
    def of(cls, trial: Trial, metric: Metric | None, baseline: Scores, source: Scores | None) -> "Aim":
        """`source` holds the scores of a patch's source, where those are known."""
        is_steered = "moved" in baseline.others and steering_in(trial) is not None
        measure = trial.measure or ("metric" if metric is not None else "moved" if is_steered else "loss")
        if measure not in (*USUAL_MEASURES, *baseline.others):
            raise InputError(f"measure={measure!r} is not 'loss' or 'accuracy', and nothing observes or derives it.")
        if trial.direction is not None:
            return cls(measure, trial.direction)
        if source is not None and abs(gap := cls(measure, "rise").effect(source, baseline)) > _noise(baseline, measure):
            return cls(measure, "rise" if gap > 0 else "fall")
        if any(isinstance(step, Patch) for step in steps_in(trial.condition)):
            return cls(measure, "either")
        expected = {"loss": "rise", "accuracy": "fall", "moved": "rise"}
        if isinstance(metric, str):
            expected["metric"] = HARM[metric]
        return cls(measure, expected.get(measure, "either"))

    def effect(self, scores: Scores, baseline: Scores) -> float:
        change = mean_of(scores, self.measure) - mean_of(baseline, self.measure)
        return {"rise": change, "fall": -change, "either": abs(change)}[self.direction]

    def contest(self, scores: Scores, baseline: Scores) -> Contest:
        _, low, high = change_in(self.measure, scores, baseline)
        effect, tolerance = self.effect(scores, baseline), _noise(scores, self.measure)
        excludes_zero = (low > 0 and self.direction != "fall") or (high < 0 and self.direction != "rise")
        return Contest(effect, None if math.isnan(low) else excludes_zero and effect > tolerance, tolerance)


def steering_in(trial: Trial) -> Steers | None:
    steps = [step for step in steps_in(trial.condition) if isinstance(step, Steers)]
    return steps[0] if len(steps) == 1 else None


def source_of(trial: Trial) -> Problems | None:
    """The one source of a condition that only patches, if it can be run."""
    sources = [step.source if isinstance(step, Patch) else None for step in steps_in(trial.condition)]
    is_one = bool(sources) and all(source is sources[0] for source in sources)
    return sources[0] if is_one and isinstance(sources[0], Problems) else None


def with_values(scores: Scores, values: Mapping[str, Any]) -> Scores:
    """Scores with more measures, or with others in place of their totals."""
    totals = {key: value for key, value in values.items() if key in ("loss", "count", "hits", "trials")}
    return replace(scores, **totals, others=scores.others | {key: values[key] for key in values.keys() - totals})


def _noise(scores: Scores, measure: str) -> float:
    return _ROUNDING * (abs(mean_of(scores, measure)) + 0.1)
