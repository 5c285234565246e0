"""What the tests of planes share: which layers to try, what a turn predicts, and where controls are drawn."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, warn
from mechfourier.core.stats import interval_columns, rate_interval
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Observer
from mechfourier.engine.scoring import INTACT, Scores, notes_on, score
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, Effect, Evidence, evenly_spaced, trial_of, weigh
from mechfourier.fourier.hidden.planes.quantities import checksums
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import centred
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend

USED = 0.5
"""Planes count as used where turning them has at least this share of the predicted effect."""
_MOST_LAYERS = 16
_FEWEST_CHOOSING = 10


def check_planes(planes: Any) -> None:
    if not isinstance(planes, Planes):
        raise InputError(f"Expected the result of mf.fourier.fit_planes, but got {type(planes).__name__}.")
    planes._chosen_periods(None)


def matching_set(backend: Backend, planes: Planes, problems: Problems, numbers: Numbers) -> ProblemSet:
    """Problems that ask for what the planes were fitted on."""
    check_planes(planes)
    dataset = ProblemSet(backend, problems, numbers)
    if problems.digit != planes.digit:
        remedy = "Leave at_digit out" if planes.digit is None else f"Pass problems.at_digit({planes.digit})"
        raise InputError(f"These problems ask for another part of the answer than the planes were fitted on. {remedy}.")
    return dataset


def held_out_set(backend: Backend, planes: Planes, problems: Problems, numbers: Numbers) -> ProblemSet:
    """Problems to test planes on, with a note if the planes were fitted on any of them."""
    dataset = matching_set(backend, planes, problems, numbers)
    if seen := int(torch.isin(checksums(problems), planes.fitted).sum()):
        dataset.notes.append(
            warn(f"The planes were fitted on {seen:,} of these {len(problems):,} problems, so they are not held out.")
        )
    return dataset


def unit_of(planes: Planes) -> int:
    """How far the answer must move for the digit that is asked for to move by one."""
    return 10 ** (planes.digit or 0)


def output_waves(planes: Planes, spelling: Spelling) -> tuple[list[int], Float[Tensor, "number wave"]]:
    """The tokens that the model can answer with, and the planes' waves over them, centred."""
    if planes.digit is None and spelling.by_digit:
        raise InputError("This tokenizer writes digit by digit. Fit the planes on problems.at_digit(0).")
    count, unit = len(spelling.values) if planes.digit is None else 10, unit_of(planes)
    middles = torch.tensor(spelling.values[:count], dtype=torch.float64) * unit + (unit - 1) / 2
    return list(spelling.token_ids[:count]), centred(planes._waves(middles))


class Experiment:
    """Interventions on planes: a survey of layers without controls, and then controls where they matter.

    Attributes:
        layers: The layers to survey.
        ranked: The rows on which the draws are scored.
        choosing: The other rows, which choose the layer that gets controls.
    """

    def __init__(
        self, backend: Backend, planes: Planes, problems: Problems, layers: Indices | None, numbers: Numbers
    ) -> None:
        self.dataset = held_out_set(backend, planes, problems, numbers)
        self._planes, self._layers_are_given = planes, layers is not None
        self.layers = _worth_trying(planes) if layers is None else sorted(planes._chosen_layers(layers))
        self.ranked = evenly_spaced(len(problems), CONTROL_EXAMPLES)
        self.choosing = sorted(set(range(len(problems))) - set(self.ranked))
        self.targets = torch.tensor(problems.targets, dtype=torch.float64)
        self._cycle = 0  # After how many steps the predictions come round again. 0 is never.
        if planes.digit is not None:
            self._cycle = 10
        elif self.dataset.spelling.circular:
            self._cycle = len(self.dataset.spelling.values)

    def modulus(self, periods: Iterable[float]) -> int:
        """What these periods decide about a prediction: its remainder modulo this. Periods 5 and 2.5 both give 5."""
        moduli = [Fraction(period / unit_of(self._planes)).limit_denominator(1000).numerator for period in periods]
        return min(math.gcd(math.lcm(*moduli), self._cycle), 2**53)

    def expected(self, answers: Float[Tensor, " row"], modulus: int) -> Float[Tensor, " row"]:
        """What would be predicted if these were the answers.

        It is NaN where that could show nothing: where it has the remainder of the true answer, or a remainder outside
        those that the planes were fitted on.
        """
        wanted = answers if self._planes.digit is None else answers.abs() // unit_of(self._planes)
        if self._cycle:
            wanted = wanted % self._cycle
        fitted, modulus = self._planes.targets.double(), max(modulus, 1)
        is_known = torch.isin(wanted % modulus, fitted % modulus)
        if not self._cycle:
            is_known |= (fitted.min() <= wanted) & (wanted <= fitted.max())
        return wanted.where(is_known & ((wanted - self.targets) % modulus != 0), torch.nan)

    def survey(self, edits: Mapping[Any, Intervention], observe: Observer | None = None) -> dict[Any, Scores]:
        """The intact model and each intervention, on every problem."""
        conditions = {name: [edit._bind(self.dataset.backend)] for name, edit in edits.items()}
        return score(self.dataset, {INTACT: (), **conditions}, "Turning the planes", observe)

    def controlled_layers(self, effect: Callable[[int, Sequence[int]], float]) -> list[int]:
        """Every layer that the user named; or else the first with a real effect, or failing that with the largest.

        `effect` gives a layer's effect on some rows.
        """
        if self._layers_are_given:
            return self.layers
        rows = self.choosing if len(self.choosing) >= _FEWEST_CHOOSING else self.ranked
        effects = pd.Series({layer: effect(layer, rows) for layer in self.layers}).fillna(-math.inf)
        return [int(effects.clip(upper=USED).idxmax())]

    def against_controls(
        self, edits: Mapping[Any, Intervention], draws: Draws, effect: Effect, observe: Observer | None = None
    ) -> Evidence | None:
        if not draws.count or not edits:
            return None
        trials = {name: trial_of(self.dataset.backend, [edit], draws) for name, edit in edits.items()}
        subset = self.dataset.take(self.ranked)
        return weigh(subset, trials, "Controls", control_examples=None, observe=observe, effect=effect)

    def notes(self, intact: Scores, evidence: Evidence | None) -> list[str]:
        notes = notes_on(self.dataset, intact)
        if evidence is None:
            return notes
        if not self._layers_are_given and len(self.layers) > 1 and len(self.choosing) < _FEWEST_CHOOSING:
            enough = CONTROL_EXAMPLES + _FEWEST_CHOOSING
            notes.append(f"With under {enough} problems, the layer that gets controls is chosen on the same ones.")
        return notes + evidence.notes()


def share_columns(name: str, hits: Tensor, trials: Tensor) -> dict[str, float]:
    """A share of the trials with its interval, or NaN if there were none."""
    if not trials.any():
        return interval_columns(name, math.nan, math.nan, math.nan)
    return interval_columns(name, *rate_interval(hits.double(), trials.double()))


def draws_of(evidence: Evidence | None, name: Hashable) -> list[Scores]:
    """The draws of every kind of control that a condition got."""
    kinds = {} if evidence is None else evidence.draws.get(name, {})
    return [draw for draws in kinds.values() for draw in draws]


def p_value_of(evidence: Evidence | None, name: Hashable) -> float:
    return math.nan if evidence is None else evidence.p_value(name)


def _worth_trying(planes: Planes) -> list[int]:
    """The layers from two before the first readable one. Where none is readable, a few spread over the model."""
    layers, readable = sorted(planes.layers), planes.table["layer"][planes.table["readable"]]
    most = 4
    if len(readable):
        layers, most = layers[max(layers.index(readable.min()) - 2, 0) :], _MOST_LAYERS
    places = torch.linspace(0, len(layers) - 1, min(most, len(layers))).round().long()
    return [layers[place] for place in places]
