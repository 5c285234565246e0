"""The one rule by which summaries say what held and what failed."""

import math
from collections.abc import Mapping

from mechfourier.core.stats import LEVEL

_MOST_NAMED = 6


def verdict(p_values: Mapping[str, float], *, beats: str = "their controls") -> str:
    """Which of some findings beat their controls at the 5% level, which did not, and which had none.

    Args:
        p_values: Each finding's name, as it should read in the sentence, and its p-value or NaN.
        beats: What the findings were set against.
    """
    held = [name for name, p in p_values.items() if p <= LEVEL]
    failed = [f"{name} (p = {p:.2g})" for name, p in p_values.items() if p > LEVEL]
    untested = [name for name, p in p_values.items() if math.isnan(p)]
    if not held and not failed:
        return "No controls were drawn."
    sentences = [f"Beyond {beats} (p ≤ {LEVEL}): {_listed(held) or 'none'}."]
    if failed:
        sentences.append(f"Not beyond them: {_listed(failed)}.")
    if untested:
        sentences.append(f"Without controls: {_listed(untested)}.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")
