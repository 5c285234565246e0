"""The one rule for verdicts: draws in rounds, q-values over a result's conditions, and the words for both."""

import math
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mechfourier.core.errors import check_count
from mechfourier.core.stats import LEVEL, p_value

ROUNDS = (4, 9, 19, 39, 79, 159, 319, 639, 1279)
"""The most draws that a control has after each round. Each halves the smallest p-value."""
FOUND, NOT_FOUND, UNDECIDED, UNTESTED = "found", "not found", "undecided", "untested"
VERDICT_COLUMNS = ["p_value", "q_value", "verdict"]
_MOST_NAMED = 6


@dataclass
class Contest:
    """A real effect and the draws that it has to beat. Larger is more, so an effect that should fall is negated.

    Attributes:
        clear: Whether its paired interval excludes zero in the direction that was asked for. None if the data give no
            interval.
        tolerance: A draw that comes this close does as much.
        draws: The effects of each control's draws.
    """

    real: float
    clear: bool | None = True
    tolerance: float = 0.0
    draws: dict[str, list[float]] = field(default_factory=dict)

    def p_values(self) -> dict[str, float]:
        """One for each control."""
        return {kind: p_value(self.real, own, self.tolerance) for kind, own in self.draws.items() if own}

    def p_value(self) -> float:
        """The largest over the controls. It is 1 where the interval has spared the draws."""
        return max(self.p_values().values(), default=math.nan if self.clear else 1.0)

    def hardest(self) -> str | None:
        """The control with the largest p-value; among equals, the one whose draws do most."""
        p_values = self.p_values()
        return max(p_values, key=lambda kind: (p_values[kind], max(self.draws[kind])), default=None)

    def is_matched(self) -> bool:
        """Whether some draw has done as much."""
        return any(not draw < self.real - self.tolerance for own in self.draws.values() for draw in own)

    def fewest_draws(self) -> int:
        return min((len(own) for own in self.draws.values() if own), default=0)


def check_controls(controls: int | None) -> None:
    if controls is not None:
        check_count("controls", controls, 0, ROUNDS[-1])


def draw_in_rounds(
    contests: Mapping[Any, Contest], draw: Callable[[list[Any], int], None], controls: int | None = None
) -> None:
    """Draw for each contest until a draw has done as much, its verdict can be given, or a control has no more to give.

    Stopping at the first draw that does as much leaves the p-value valid (Besag and Clifford 1991).

    Args:
        contests: All that one result tests.
        draw: `draw(names, count)` brings every control of those contests up to `count` draws.
        controls: Draw exactly this many for every contest instead.
    """
    if controls is not None:
        if controls and contests:
            draw(list(contests), controls)
        return
    going, count = [name for name, contest in contests.items() if contest.clear], 0
    while going and count < ROUNDS[-1]:
        count = _next_count(contests, going, count)
        draw(going, count)
        q = dict(zip(contests, _q_values_of(contests.values()), strict=True))
        going = [
            name
            for name in going
            if q[name] > LEVEL and not contests[name].is_matched() and contests[name].fewest_draws() == count
        ]


def _next_count(contests: Mapping[Any, Contest], going: list[Any], count: int) -> int:
    """The end of the next round, or the count before it at which those that are `going` would all be found."""
    others = [_counted_p(contest) for name, contest in contests.items() if name not in going]
    counts = range(count + 1, ROUNDS[bisect(ROUNDS, count)])
    return counts.start + bisect(counts, False, key=lambda n: q_values([1 / (1 + n)] * len(going) + others)[0] <= LEVEL)


def q_values(p_values: Sequence[float]) -> list[float]:
    """Benjamini and Hochberg's. A NaN is a condition that was not tested, and does not count."""
    p = np.array(p_values, dtype=float)
    largest_first = np.argsort(p)[: np.isfinite(p).sum()][::-1]
    ranks = np.arange(len(largest_first), 0, -1)
    p[largest_first] = np.minimum.accumulate(p[largest_first] * len(ranks) / ranks)
    return p.round(12).tolist()  # Or 3 × (1 / 60) could miss 0.05.


def _counted_p(contest: Contest) -> float:
    return contest.p_value() if contest.clear else 1.0


def _q_values_of(contests: Iterable[Contest]) -> list[float]:
    return q_values(list(map(_counted_p, contests)))


def judged(contests: Mapping[Any, Contest]) -> dict[Hashable, dict[str, Any]]:
    """Each contest's `p_value`, its `q_value` among these, and its `verdict`."""
    columns: dict[Hashable, dict[str, Any]] = {}
    for (name, contest), q in zip(contests.items(), _q_values_of(contests.values()), strict=True):
        columns[name] = {"p_value": contest.p_value(), "q_value": q, "verdict": _verdict(contest, q)}
    return columns


def untested() -> dict[str, Any]:
    """The same columns for a condition without controls."""
    return {"p_value": math.nan, "q_value": math.nan, "verdict": UNTESTED}


def _verdict(contest: Contest, q: float) -> str:
    if math.isnan(q):
        return UNTESTED
    if q <= LEVEL:
        return FOUND
    if contest.clear is None or (contest.clear and not contest.is_matched()):
        return UNDECIDED
    return NOT_FOUND


def verdict_sentences(verdicts: Mapping[str, str], *, beats: str = "the controls") -> str:
    """Which findings held, which did not, and which could not be told.

    Args:
        verdicts: Each finding's name, as it should read in a sentence, and its verdict.
        beats: What the findings were set against.
    """
    named = {word: [name for name, own in verdicts.items() if own == word] for word in (FOUND, NOT_FOUND, UNDECIDED)}
    if not any(named.values()):
        return "No controls were drawn."
    sentences = []
    if found := named[FOUND]:
        sentences.append(f"The effect of {listed(found)} beats {beats}.")
    if failed := named[NOT_FOUND]:
        sentences.append(f"The effect of {listed(failed)} is not shown to beat {beats}.")
    if undecided := named[UNDECIDED]:
        sentences.append(f"A verdict on {listed(undecided)} needs more draws or examples.")
    return " ".join(sentences)


def listed(names: Iterable[Any], most: int = _MOST_NAMED) -> str:
    """Some names as a sentence gives them: "a, b and c"."""
    words = [str(name) for name in names]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
