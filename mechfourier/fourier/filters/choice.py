"""Which waves an experiment tests, and on which problems."""

from dataclasses import dataclass
from typing import Any

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.data import Problems
from mechfourier.fourier.readout.final import answered_inside, tracking_waves
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.study import Study

MOST_FOLLOWED = 16
_MOST_READ = 512


@dataclass(frozen=True)
class Choice:
    """The waves to test, the study to test them on, and what a result should say of both."""

    frequencies: list[float]
    study: Study
    facts: dict[str, Any]
    notes: list[str]


def choose_waves(
    study: Study, space: NumberSpace, periods: Periods | None, components: Indices | None, validation: Problems | None
) -> Choice:
    """The waves that were asked for, or else those that track the answer on other problems, shortest period first."""
    notes, chosen_on = list(space.notes), 0
    if periods is not None or components is not None:
        if validation is not None:
            raise InputError("validation= is for choosing the periods, but they are given. Leave one of the two out.")
        waves = space.frequencies(periods, components)
    else:
        choosing, study = study.split(validation)
        tracked, chosen_on = tracked_in(choosing, space), min(len(choosing), _MOST_READ)
        if len(tracked) > MOST_FOLLOWED:
            notes.append(f"{len(tracked)} waves track the answer, and only the {MOST_FOLLOWED} strongest are tested.")
        waves = sorted(tracked[:MOST_FOLLOWED], reverse=True)
    facts = space.facts() | {"chosen_on": chosen_on, "periods": [space.period_of(k) for k in waves]}
    return Choice(waves, study, facts, notes)


def tracked_in(study: Study, space: NumberSpace) -> list[int]:
    """The components of the final logits that track these problems' answers, strongest first."""
    if not (waves := tracking_waves(*answered_inside(study.at_most(_MOST_READ), space))):
        raise InputError(
            f"No wave in the logits tracks the answer on {len(study):,} problems, so there is no period to test. "
            "Give periods=, or more problems."
        )
    return waves
