"""Keeping the rows that choose something apart from those that test it."""

import random
from collections.abc import Hashable, Sequence

from mechfourier.core.errors import InputError
from mechfourier.engine.dataset import Dataset

_ENOUGH_TO_CHOOSE = 32
_FEWEST_TEXTS = 4


def set_aside(
    dataset: Dataset, labels: Sequence[Hashable] | None, share: float | None, seed: int
) -> tuple[list[int], list[int]]:
    """Rows to choose on, and the rest. Every fourth of some ordered problems could have one parity, so it is random."""
    if share is not None and not 0 < share < 1:
        raise InputError(f"share={share!r} is the part of the data that chooses, so it lies between 0 and 1.")
    labels = _alike(dataset) if labels is None else list(labels.tolist() if hasattr(labels, "tolist") else labels)
    if len(labels) != len(dataset):
        raise InputError(f"by= needs a label for each of the {len(dataset):,} rows, but has {len(labels):,}.")
    groups = list(dict.fromkeys(labels))
    if (size := len(groups)) < 2:
        raise InputError("One example is too few both to choose on and to test. Give more, or validation=.")
    count = max(size // 4, min(size // 2, _ENOUGH_TO_CHOOSE)) if share is None else max(1, int(share * size))
    aside = {groups[place] for place in random.Random(int(seed)).sample(range(size), count)}
    is_aside = [label in aside for label in labels]
    return [row for row, own in enumerate(is_aside) if own], [row for row, own in enumerate(is_aside) if not own]


def _alike(dataset: Dataset) -> list[Hashable]:
    """A label for each row, which it shares with its repeats and with the other pieces of its text."""
    if (tokens := dataset.token_rows()) is None:
        return list(dataset.origin)
    if len(set(dataset.origin)) < _FEWEST_TEXTS:  # A book or two can only be split by the page.
        return [tuple(row) for row in tokens]
    texts: dict[int, list[tuple[int, ...]]] = {}
    for example, row in zip(dataset.origin, tokens, strict=True):
        texts.setdefault(example, []).append(tuple(row))
    first: dict[Hashable, int] = {}
    alike = {example: first.setdefault(tuple(pieces), example) for example, pieces in texts.items()}
    return [alike[example] for example in dataset.origin]
