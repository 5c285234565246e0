"""What the tests of planes share: fresh problems, which layers to try, and what a turn predicts."""

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.verdicts import VERDICT_COLUMNS, check_controls
from mechfourier.data import Problems
from mechfourier.fourier.hidden.planes.quantities import checksums
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import centred
from mechfourier.study import Evidence, Numbers, Spelling, Study

USED = 0.5
"""Planes count as used where turning them has at least this share of the predicted effect."""
_CLEARLY_USED = 0.75  # A layer that is chosen at just over half would often fall short on other problems.
_MOST_LAYERS = 16

Weigh = Callable[..., Evidence]


def check_planes(planes: Any, *problems: Problems) -> None:
    """Refuse what has no planes, and problems that ask for something else than those were fitted on."""
    if not isinstance(planes, Planes):
        raise InputError(f"Expected the result of mf.fourier.fit_planes, but got {type(planes).__name__}.")
    planes._chosen_periods(None)
    if not all(isinstance(own, Problems) and len(own) for own in problems):
        raise InputError("Planes are tested on problems, such as mf.addition().test.")
    if any(own.digit != planes.digit for own in problems):
        remedy = "Leave at_digit out" if planes.digit is None else f"Pass problems.at_digit({planes.digit})"
        raise InputError(f"These problems ask for another part of the answer than the planes were fitted on. {remedy}.")


def fresh_study(model: Any, planes: Planes, problems: Problems, numbers: Numbers, seed: int) -> tuple[Study, list[str]]:
    """The study of the problems that the planes were not fitted on, and a note if any are left out."""
    check_planes(planes, problems)
    study = Study(model, problems, numbers, seed=seed)
    fresh = (~torch.isin(checksums(problems), planes.fitted)).nonzero()[:, 0]
    if not len(fresh):
        raise InputError("The planes were fitted on all these problems, or on their mirror images. Give others.")
    seen = len(problems) - len(fresh)
    return study.take(fresh), [f"{seen:,} problems are left out, since the planes were fitted on them."] * bool(seen)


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


class Change(NamedTuple):
    """One condition: the planes of a `subject` in a `layer`, turned by a `shift`, or with None removed."""

    subject: Any
    layer: int
    shift: int | None


class Experiment:
    """Interventions on planes, layer by layer.

    Attributes:
        layers: The layers to survey.
    """

    def __init__(
        self, model: Any, planes: Planes, problems: Problems, layers: Indices | None, controls: int | None, **how: Any
    ) -> None:
        check_controls(controls)
        self.study, self.notes = fresh_study(model, planes, problems, **how)
        self._planes, self._controls, self._layers_are_given = planes, controls, layers is not None
        self.layers = _worth_trying(planes) if layers is None else sorted(planes._chosen_layers(layers))
        self._targets = torch.tensor(problems.targets, dtype=torch.float64)
        self._cycle = 0  # After how many steps the predictions come round again. 0 is never.
        if planes.digit is not None:
            self._cycle = 10
        elif self.study.numbers.circular:
            self._cycle = len(self.study.numbers.values)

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
        return wanted.where(is_known & ((wanted - self._targets) % modulus != 0), torch.nan)

    def run(self, weigh: Weigh, changes: Mapping[Change, Any], measure: str) -> tuple[Evidence, Evidence]:
        """The evidence of a survey of every change without controls, and of the test of some.

        Those are in every layer that the user named. Otherwise some problems choose each subject's first layer with
        a clear effect, or failing that with the largest, and the others test it. An idle decoy has nothing to prove.
        """
        surveyed = weigh(self.study, changes, controls=0)
        self.notes += surveyed.notes
        if self._controls == 0:
            return surveyed, surveyed
        choosing, testing = (self.study, self.study) if self._layers_are_given else self.study.split()
        values = surveyed.examples(dict.fromkeys(Change._fields)).dropna(subset="shift")
        effects = values[values["example"].isin(choosing.examples)].groupby(["subject", "layer"])[measure].mean()
        if not self._layers_are_given:
            effects = effects[effects.fillna(-math.inf).clip(upper=_CLEARLY_USED).groupby("subject").idxmax()]
        decoy = self._planes.decoy and self._planes.decoy.of
        chosen = [place for place, effect in effects.items() if place[0] != decoy or effect >= USED]
        tested = weigh(
            testing, {name: changes[name] for name in changes if name[:2] in chosen}, controls=self._controls
        )
        self.notes += [note for note in tested.notes if note not in self.notes]
        return surveyed, tested


def rows_of(surveyed: Evidence, tested: Evidence) -> dict[Any, dict[str, Any]]:
    """Each condition's row of the survey, with the controls and the verdict of its test if it had one."""
    table, tests = surveyed.table(), tested.table()
    rows = dict(zip(surveyed.scores, table.to_dict("records"), strict=True))
    of_controls = tests[[*tests.filter(regex="^control|^draws"), *VERDICT_COLUMNS]].to_dict("records")
    return rows | {name: rows[name] | own for name, own in zip(tested.scores, of_controls, strict=True)}


def _worth_trying(planes: Planes) -> list[int]:
    """The layers from two before the first readable one. Where none is readable, a few spread over the model."""
    layers, readable = sorted(planes.layers), planes.table["layer"][planes.table["readable"]]
    most = 4
    if len(readable):
        layers, most = layers[max(layers.index(readable.min()) - 2, 0) :], _MOST_LAYERS
    places = torch.linspace(0, len(layers) - 1, min(most, len(layers))).round().long()
    return [layers[place] for place in places]
