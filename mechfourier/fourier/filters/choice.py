"""Which components an intervention tests, and which are its controls."""

import random
from typing import Any

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.fourier.readout.lens import fourier_lens
from mechfourier.fourier.space import NumberSpace, Periods


def chosen_or_peaks(
    model: Any,
    problems: Problems,
    space: NumberSpace,
    periods: Periods | None,
    components: Indices | None,
    numbers: Numbers,
) -> list[int]:
    """The components asked for, or else those of the lens's peaks, from the shortest period to the longest."""
    if periods is not None or components is not None:
        return space.choose(periods, components)
    if (peaks := fourier_lens(model, problems, numbers=numbers).peaks()).empty:
        raise InputError("The lens finds no peak in this model, so there is no period to test. Give periods=.")
    return sorted(set(peaks["component"].tolist()), reverse=True)


def other_components(space: NumberSpace, chosen: list[int], count: int, rng: random.Random) -> list[int]:
    """Random components, away from the chosen ones and from the neighbours that those spill into."""
    rest = sorted(set(space.components) - set(chosen))
    apart = [k for k in rest if k - 1 not in chosen and k + 1 not in chosen]
    pool = apart if len(apart) >= count else rest
    return rng.sample(pool, min(count, len(pool)))
