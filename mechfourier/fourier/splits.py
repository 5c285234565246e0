"""Keeping the problems that choose something apart from those that score it."""

import random

from mechfourier.core.errors import InputError
from mechfourier.engine.answers import ProblemSet

_ENOUGH_TO_CHOOSE = 32


def set_aside(size: int, seed: int, count: int | None = None) -> tuple[list[int], list[int]]:
    """Rows to choose on, and the rest. By default those are a quarter, but up to a half where that is under 32.

    They are drawn at random, since every fourth of some ordered problems could all have the same parity.
    """
    if count is None:
        count = max(size // 4, min(size // 2, _ENOUGH_TO_CHOOSE))
    aside = set(random.Random(int(seed)).sample(range(size), count))
    return sorted(aside), [row for row in range(size) if row not in aside]


def choosing_and_scoring(
    problems: ProblemSet, validation: ProblemSet | None, seed: int, count: int | None = None
) -> tuple[ProblemSet, ProblemSet]:
    """The validation problems and all of `problems`; or, without any, two parts of `problems`."""
    if validation is not None:
        return validation, problems
    if len(problems) < 2:
        raise InputError("One problem is too few both to choose on and to score. Give more, or validation=.")
    aside, rest = set_aside(len(problems), seed, count)
    return problems.take(aside), problems.take(rest)


def overlap_notes(choosing: ProblemSet, scored: ProblemSet) -> list[str]:
    seen = set(map(tuple, choosing.rows))
    if shared := sum(tuple(row) in seen for row in scored.rows):
        return [f"{shared:,} test problems are also validation problems, so their scores are too hopeful."]
    return []
