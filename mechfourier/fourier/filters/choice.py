"""Which waves an experiment tests, on which problems, and which waves are its controls."""

import math
from dataclasses import dataclass
from typing import Any

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.data.problems import Problems
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.scoring import Scores, notes_on
from mechfourier.evaluation.evidence import evenly_spaced
from mechfourier.fourier.readout.final import final_logits, places_of, tracking_waves
from mechfourier.fourier.readout.selection import circle_notes
from mechfourier.fourier.space import Frequencies, NumberSpace, Periods, period_of
from mechfourier.fourier.splits import choosing_and_scoring, overlap_notes
from mechfourier.interventions.controls import Draws
from mechfourier.models.backends import Backend

MOST_FOLLOWED = 16
_MOST_READ = 512


@dataclass(frozen=True)
class Choice:
    """The waves to test, and the problems to score them on.

    Attributes:
        chosen_on: How many other problems chose the waves. It is 0 if the user did.
    """

    frequencies: list[float]
    problems: ProblemSet
    chosen_on: int
    notes: list[str]

    def facts(self, space: NumberSpace) -> dict[str, Any]:
        periods = [period_of(space, k) for k in self.frequencies]
        own = {"examples": len(self.problems), "chosen_on": self.chosen_on, "periods": periods}
        return self.problems.facts() | space.facts() | own


def choose_waves(
    backend: Backend,
    space: NumberSpace,
    problems: Problems,
    periods: Periods | None,
    components: Indices | None,
    validation: Problems | None,
    seed: int,
) -> Choice:
    """The waves that were asked for, or else those that track the answer on other problems, shortest period first."""
    dataset = ProblemSet(backend, problems, space.spelling)
    if periods is not None or components is not None:
        if validation is not None:
            raise InputError("validation= is for choosing the periods, but they are given. Leave one of the two out.")
        return Choice(space.frequencies(periods, components), dataset, 0, [])
    others = None if validation is None else ProblemSet(backend, validation, space.spelling)
    choosing, scored = choosing_and_scoring(dataset, others, seed)
    if not (waves := tracked_in(space, choosing)):
        raise InputError(
            f"No wave in the logits tracks the answer on {len(choosing):,} problems, so there is no period to test. "
            "Give periods=, or more problems."
        )
    notes = overlap_notes(choosing, scored)
    if len(waves) > MOST_FOLLOWED:
        notes.append(f"{len(waves)} waves track the answer, and only the {MOST_FOLLOWED} strongest are tested.")
    return Choice(sorted(waves[:MOST_FOLLOWED], reverse=True), scored, min(len(choosing), _MOST_READ), notes)


def tracked_in(space: NumberSpace, problems: ProblemSet) -> list[int]:
    """The components of the final logits that track these problems' answers, strongest first."""
    some = problems.take(evenly_spaced(len(problems), _MOST_READ))
    places, inside = places_of(space, some)
    return tracking_waves(final_logits(space, some)[inside], places[inside])


def other_components(space: NumberSpace, avoided: Frequencies, size: int, draws: Draws) -> list[list[int]]:
    """Different random groups of other components. Where enough are left, they avoid the neighbours too."""
    rest = [k for k in space.components if all(abs(k - other) >= 1 for other in avoided)]
    apart = [k for k in rest if all(abs(k - other) > 1 for other in avoided)]
    pool = apart if math.comb(len(apart), size) >= max(draws.count, 1) else rest
    return draws.subsets("other components", pool, min(size, len(pool))) if pool else []


def notes_in(space: NumberSpace, problems: ProblemSet, intact: Scores) -> list[str]:
    """What the number space, the problems and the intact model's answers call for."""
    return space.notes + circle_notes(space.spelling, problems) + notes_on(problems, intact)
