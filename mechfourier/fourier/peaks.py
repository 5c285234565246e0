"""From significant components to peaks: one for each wave, with its true period and the period it is a harmonic of."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

_HIGHEST_HARMONIC = 8


@dataclass(frozen=True)
class Peak:
    component: int
    period: float
    base_period: float
    harmonic: int


def find_peaks(
    significant: np.ndarray, excess: np.ndarray, power: np.ndarray, coherence: np.ndarray, cycle: int
) -> list[Peak]:
    """The waves in one spectrum.

    Args:
        significant: Which components passed their test.
        excess: Each component over its background.
        power: Each coefficient's mean square.
        coherence: The mean real product of each coefficient's conjugate with the next coefficient.
        cycle: The longest period.
    """
    bins = np.arange(1, len(power) + 1)
    leaked, places = np.zeros(len(power)), {}
    for index in sorted(np.flatnonzero(significant).tolist(), key=lambda index: -power[index]):
        amplitude = math.sqrt(power[index])
        if amplitude <= 2 * leaked[index]:
            continue  # A wave between two bins spills into all the others.
        offset = _offset(index, power, coherence)
        place = bins[index] + offset
        if offset:
            for centre in (place, -place):
                spread = np.abs(np.sin(np.pi * (bins - centre) / cycle))
                leaked += amplitude * abs(math.sin(math.pi * offset / cycle)) / np.maximum(spread, 1e-12)
        is_between = abs(offset) >= 0.05 and excess[index + (1 if offset > 0 else -1)] >= 1.25
        places[int(bins[index])] = place if is_between else float(bins[index])
    return [Peak(k, cycle / place, *_base(place, places, cycle)) for k, place in sorted(places.items())]


def _offset(index: int, power: np.ndarray, coherence: np.ndarray) -> float:
    """How far a wave lies from its bin (Quinn's estimator), or 0 unless both neighbours tell the same story."""
    if index in (0, len(power) - 1):
        return 0.0
    left, right = coherence[index - 1] / power[index], coherence[index] / power[index]
    if max(left, right) >= 1:
        return 0.0
    by_left, by_right = left / (1 - left), -right / (1 - right)
    if by_left * by_right <= 0 or abs(by_left - by_right) > 0.6 * max(abs(by_left), abs(by_right)):
        return 0.0
    return float(np.clip(by_right if by_right > 0 else by_left, -0.6, 0.6))


def _base(place: float, places: dict[int, float], cycle: int) -> tuple[float, int]:
    """The longest peak that this one is a harmonic of, or else the short whole period in which it repeats."""
    bases = [(cycle / place, 1)]
    for other in places.values():
        harmonic = round(place / other)
        slack = 0.25 if other.is_integer() else 0.1 * harmonic
        if other > 1 and 2 <= harmonic <= _HIGHEST_HARMONIC and abs(place - harmonic * other) <= slack:
            bases.append((cycle / other, harmonic))
    frequency = Fraction(place / cycle).limit_denominator(12)
    if frequency.numerator > 1 and abs(place - cycle * frequency) <= 0.25:
        bases.append((float(frequency.denominator), frequency.numerator))
    return max(bases)
