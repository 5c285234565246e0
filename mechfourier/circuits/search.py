"""The fewest top units that recover most of the gap."""

from collections.abc import Callable

from mechfourier.core.stats import evenly_spaced

ENOUGH = 0.8
_SIZES = (1, 2, 3, 4, 6, 8), (12, 16, 24, 32, 48, 64), (96, 128, 192, 256, 384, 512), (1024, 2048, 4096, 8192)
_AT_ONCE = 6


def recovery_by_size(recoveries: Callable[[list[int]], list[float]], most: int) -> dict[int, float]:
    """The recovery of the top units at growing sizes, and then more finely below the first size that is enough.

    `recoveries` patches several sizes at once, since they share their passes. No size is above `most`.
    """
    curve: dict[int, float] = {}
    stages = iter(_SIZES)
    while True:
        if (enough := smallest_enough(curve)) is None:
            sizes = sorted({min(size, most) for size in next(stages, ())} - curve.keys())
        else:
            between = range(max((size for size in curve if size < enough), default=0) + 1, enough)
            sizes = [between[-1 - place] for place in evenly_spaced(len(between), _AT_ONCE)]
        if not sizes:
            return dict(sorted(curve.items()))
        curve |= dict(zip(sizes, recoveries(sizes), strict=True))


def smallest_enough(curve: dict[int, float]) -> int | None:
    return min((size for size, recovery in curve.items() if recovery >= ENOUGH), default=None)
